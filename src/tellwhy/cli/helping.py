"""How --help is laid out. Typer's own shows Python's types, and every command in one heap."""

from itertools import groupby
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for one in self.params:
            if isinstance(one, TyperArgument):
                one.metavar = one.metavar or one.name.upper()

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """All that must be typed, as in `approve ID --by NAME [OPTIONS]`."""
        needed = (one for one in self.params if one.required or isinstance(one, TyperArgument))
        return [*(_as_typed(one, ctx) for one in needed), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind, some in groupby(self.get_params(ctx), lambda one: one.param_type_name):
            with formatter.section(f"{kind.capitalize()}s"):
                formatter.write_dl([(_name(one, ctx), _meaning(one)) for one in some])


class Sections(TyperGroup):
    """Commands under their headings, which typer itself shows only in rich's boxes."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        commands: list[Any] = [*self.commands.values()]
        for heading in dict.fromkeys(one.rich_help_panel for one in commands):
            under = (one for one in commands if one.rich_help_panel == heading)
            with formatter.section(heading):
                formatter.write_dl([(one.name.ljust(width), one.short_help) for one in under])


def _as_typed(parameter: Any, ctx: Any) -> str:
    name = _name(parameter, ctx).replace(" / ", "|") + "..." * (parameter.nargs != 1)
    return name if parameter.required else f"[{name}]"


def _name(parameter: Any, ctx: Any) -> str:
    is_argument = isinstance(parameter, TyperArgument)
    return str(parameter.metavar if is_argument else parameter.get_help_record(ctx)[0])


def _meaning(parameter: Any) -> str:
    has_default = parameter.default not in (None, "", False)
    return f"{parameter.help}{f' Default: {parameter.default}.' * has_default}"
