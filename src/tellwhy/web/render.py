"""Fill a template. A page holds its style and script, so it also works as a file."""

from base64 import b64encode
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tellwhy.events.pending import next_commands
from tellwhy.events.steps import message_of
from tellwhy.explain import approvers, phrases, wording
from tellwhy.explain.grounds import grounds
from tellwhy.explain.layout import safe
from tellwhy.text import language
from tellwhy.text.display import clip, dollars, percent, shorten
from tellwhy.text.json_text import as_text, dumps
from tellwhy.text.recorded import translated
from tellwhy.web import visitor

_FOLDER = Path(__file__).with_name("templates")
_SCRIPT = "".join((_FOLDER / name).read_text("utf-8") for name in ("operations.js", "viewer.js"))
_STYLES = ("viewer.css", "operations.css", "lists.css", "run.css")
_DIGEST = b64encode(sha256(_SCRIPT.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; script-src 'sha256-{_DIGEST}'; style-src 'unsafe-inline'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def render(template: str, **context: Any) -> str:
    return _environment.get_template(f"{template}.html").render(context)


def compile_templates() -> None:
    """Compile every template now, so that the first request need not wait for it."""
    for name in _environment.list_templates(["html"]):
        _environment.get_template(name)


def _time_zone() -> str:
    """Name the zone of every time on a page, which is that of `why` and `stats` too."""
    now = datetime.now().astimezone()
    return f"UTC{now.isoformat()[-6:]} ({now:%Z})" if now.utcoffset() else "UTC"


def _shown(value: Any) -> Any:
    """Prepare a value for output: None is empty, and unsafe characters are spelt out."""
    return "" if value is None else safe(value) if type(value) is str else value


class _Environment(Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read a key as Jinja does, but without first failing to find an attribute."""
        if type(obj) is dict and attribute in obj and attribute not in _OF_A_DICT:
            return obj[attribute]
        return super().getattr(obj, attribute)


_OF_A_DICT = frozenset(dir(dict))
_environment = _Environment(
    loader=FileSystemLoader(_FOLDER),
    autoescape=True,
    extensions=["jinja2.ext.i18n"],
    auto_reload=False,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.policies["ext.i18n.trimmed"] = True
_environment.install_gettext_callables(  # type: ignore[attr-defined]
    language._, language.ngettext, newstyle=True, pgettext=language.pgettext
)
_environment.globals.update(
    script=Markup(_SCRIPT),
    style=Markup("".join((_FOLDER / name).read_text("utf-8") for name in _STYLES)),
    spoken=language.spoken,
    known_as=visitor.known_as,
    time_zone=_time_zone,
    content_policy=POLICY,
    next_commands=next_commands,
    grounds=grounds,
    approvers=approvers,
    phrases=phrases,
    wording=wording,
)
_environment.filters.update(
    alternative=phrases.alternative,
    amount_in=lambda key, bar, of: bar[key] / ((bar[of] or 1) if of else 1),
    clip=clip,
    dollars=dollars,
    duration=wording.duration_words,
    json=dumps,
    kind_word=wording.kind_word,
    rule_words=wording.rule_words,
    translated=lambda text, contexts: translated(contexts, text or ""),
    local_time=phrases.local_time,
    message=message_of,
    number="{:,.0f}".format,
    percent=percent,
    shorten=shorten,
    text=as_text,
    visible=safe,  # for recorded text inside a translated sentence
)
