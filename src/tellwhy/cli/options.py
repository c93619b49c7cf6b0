"""The arguments and options that several commands take, and how their values are read."""

import io
import json
import re
from datetime import datetime, timedelta
from typing import Annotated, Any

import dotenv
import typer

from tellwhy.cli.output import warn
from tellwhy.errors import UsageError
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name, suggest
from tellwhy.text.files import path_of, read_text
from tellwhy.text.json_text import Json
from tellwhy.text.language import _
from tellwhy.text.recorded import english, translated

Db = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="PATH_OR_URL", help="The journal. Default: TELLWHY_DB, else tellwhy.db."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

RunName = Annotated[str, typer.Argument(help="A run's id, the start of one, or `last`.")]
Step = Annotated[int, typer.Option(metavar="N", help="The step, as `tellwhy why` numbers it.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only the last 12h, 7d or the like, or from a date on."),
]
OfAgent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's runs.")]
Limit = Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most to list.")]

By = Annotated[
    str, typer.Option(metavar="NAME", help="Your name, for the record. Default: your login.")
]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Your reason, for the record.")]

Target = Annotated[
    str,
    typer.Argument(
        help="The agent: file.py, file.py:name, module:name, a workflow's YAML file, or one of the "
        "examples refund, support, weather, minutes and copywriter."
    ),
]
Moved = Annotated[
    str | None,
    typer.Option("--target", metavar="TARGET", help="The run's agent, if its code has moved."),
]
Prompt = Annotated[str, typer.Argument(help="What the agent should do, in quotes.")]
Model = Annotated[
    list[str] | None,
    typer.Option(
        metavar="M",
        help="Another model than the agent's: openai:NAME, anthropic:NAME, ollama:NAME or local. "
        "Repeat it to add fallbacks.",
    ),
]
User = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="A fact about the user, such as role=support, for the policy. Repeat it for more.",
    ),
]
Conversation = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Any name. Runs under the same one go on from each other."),
]
RunWrites = Annotated[
    bool, typer.Option("--run-writes", help="Really run tools that change something.")
]
Scope = Annotated[
    str | None,
    typer.Option(metavar="S", help="Whose memories it has. Default: the id given with --user."),
]


def _load_variables(file: str | None) -> None:
    if file is not None:
        text = read_text(path_of(file), "file of variables", most_megabytes=1)
        dotenv.load_dotenv(stream=io.StringIO(text, newline=None))


EnvFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        callback=_load_variables,
        help="Take variables that are not set, such as keys, from this .env file.",
    ),
]
Files = Annotated[
    list[str] | None,
    typer.Option("--file", metavar="FILE", help="An image or a PDF. Repeat it for more."),
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_SPAN = re.compile(r"(\d{1,5}(?:\.\d+)?) ?([smhdw])")


def checked_agent(store: Store, agent: str | None) -> str | None:
    """Warn of a misspelt agent, as an empty report would look like good news."""
    if agent is not None and checked_name(agent, "--agent") not in (known := store.agents()):
        warn(
            _(
                "No run is of an agent named {agent}. {advice}",
                agent=agent,
                advice=translated("advice", suggest(agent, known)),
            )
        )
    return agent


def parse_since(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        if _SPAN.fullmatch(text.strip().lower()):
            return datetime.now().astimezone() - parse_span(text, "--since")
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(
            english(
                "error", "--since is like 30m, 12h, 7d or 2026-03-01, not {text}.", text=repr(text)
            )
        ) from None


def parse_time(text: str | None, option: str) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise UsageError(f"{option} is like 2026-03-01T15:00-05:00, not {text!r}.") from None


def parse_span(text: str, option: str) -> timedelta:
    if not (match := _SPAN.fullmatch(text.strip().lower())):
        raise UsageError(f"{option} is like 30s, 12h or 7d, not {text!r}.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def json_option(text: str, option: str) -> Any:
    try:
        return _json(text)
    except ValueError:
        raise UsageError(f"""{option} is JSON, such as '"sent"' or '{{"id": 7}}'.""") from None


def attributes_of(given: list[str] | None) -> Json:
    return dict(map(_attribute, given or ()))


def _attribute(given: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. A value that reads as JSON, such as 3 or true, is that, and else a text."""
    key, sign, value = given.partition("=")
    if not sign or not key.strip():
        raise UsageError(f"--user is KEY=VALUE, as in role=support, not {given!r}.")
    try:
        return key.strip(), _json(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return key.strip(), value


def _json(text: str) -> Any:
    """Parse JSON, but not NaN, Infinity or 1e999, which the journal cannot hold as numbers."""
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except RecursionError as error:
        raise ValueError(text) from error
    return value
