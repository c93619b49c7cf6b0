"""Fill a template. A page holds its style and script, so it also works as a file."""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tellwhy.core.approvals import next_commands
from tellwhy.core.jsontext import as_text, dumps
from tellwhy.core.outcome import message_of
from tellwhy.core.wording import clip, count, dollars, duration, percent, shorten
from tellwhy.explain import hindsight, lines, telling
from tellwhy.explain.page import safe

_FOLDER = Path(__file__).with_name("templates")
_SCRIPT = (_FOLDER / "viewer.js").read_text("utf-8")
_DIGEST = b64encode(sha256(_SCRIPT.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; script-src 'sha256-{_DIGEST}'; style-src 'unsafe-inline'; img-src data:;"
    " connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def render(template: str, **context: Any) -> str:
    return _environment.get_template(f"{template}.html").render(context)


def _shown(value: Any) -> Any:
    """Besides escaping: no recorded text can reorder the characters around it."""
    return "" if value is None else safe(value) if type(value) is str else value


_environment = Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals.update(
    script=Markup(_SCRIPT),
    style=Markup((_FOLDER / "viewer.css").read_text("utf-8")),
    content_policy=POLICY,
    next_commands=next_commands,
    tags=lines.TAGS,
    meanings=lines.MEANINGS,
    writer_of=lines.writer_of,
    source_words=lines.source_words,
    loss=telling.loss,
    chosen=telling.CHOSEN,
    no_cause=hindsight.NO_CAUSE,
    place_of_cause=hindsight.place_of_cause,
    effect_of=hindsight.effect_of,
)
_environment.filters.update(
    alternative=lines.alternative,
    amount_in=lambda key, bar, of: bar[key] / ((bar[of] or 1) if of else 1),
    clip=clip,
    counted=count,
    dollars=dollars,
    duration=duration,
    json=dumps,
    local_time=lines.local_time,
    message=message_of,
    number="{:,.0f}".format,
    percent=percent,
    shorten=shorten,
    text=as_text,
)
