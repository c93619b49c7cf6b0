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
from tellwhy.explain import approvers, terminal, terminal_diagnosis, terminal_lines, wording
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
    """Do so ahead of the first request, which would otherwise wait for it."""
    for name in _environment.list_templates(["html"]):
        _environment.get_template(name)


def _time_zone() -> str:
    """Name the zone of every time on a page, which is that of `why` and `stats` too."""
    now = datetime.now().astimezone()
    return f"UTC{now.isoformat()[-6:]} ({now:%Z})" if now.utcoffset() else "UTC"


def _shown(value: Any) -> Any:
    """Besides escaping: no recorded text can reorder the characters around it."""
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
    known_words=approvers.known_words,
    who_may_approve=approvers.who_may_approve,
    time_zone=_time_zone,
    status_word=wording.status_word,
    cause_words=wording.cause_words,
    finding_words=wording.finding_words,
    evidence_words=wording.evidence_words,
    reason_words=wording.reason_words,
    statement_words=wording.statement_words,
    pointer_words=wording.pointer_words,
    difference_words=wording.difference_words,
    saved_words=terminal_lines.saved_words,
    content_policy=POLICY,
    next_commands=next_commands,
    grounds=grounds,
    changes=terminal_lines.changes,
    tags=terminal_lines.TAGS,
    meanings=terminal_lines.MEANINGS,
    writer_of=terminal_lines.writer_of,
    source_words=terminal_lines.source_words,
    loss=terminal.loss,
    cache_words=terminal.cache_words,
    catalogue_words=terminal.catalogue_words,
    chosen=terminal.CHOSEN,
    chosen_words=lambda step: language._(terminal.CHOSEN[step["via"]], **step),
    no_cause=terminal_diagnosis.no_cause,
    cut_short=terminal_diagnosis.cut_short,
    place_of_cause=terminal_diagnosis.place_of_cause,
    effect_of=terminal_diagnosis.effect_of,
)
_environment.filters.update(
    alternative=terminal_lines.alternative,
    amount_in=lambda key, bar, of: bar[key] / ((bar[of] or 1) if of else 1),
    clip=clip,
    counted=wording.counted,
    dollars=dollars,
    duration=wording.duration_words,
    json=dumps,
    kind_word=wording.kind_word,
    rule_words=wording.rule_words,
    translated=lambda text, contexts: translated(contexts, text or ""),
    local_time=terminal_lines.local_time,
    message=message_of,
    number="{:,.0f}".format,
    percent=percent,
    shorten=shorten,
    text=as_text,
    visible=safe,  # for recorded text inside a translated sentence
)
