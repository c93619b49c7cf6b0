"""Text that stays English where it is stored, raised or told to a model, and is shown translated.

Its template is in a context, which says what kind of text it is. Where a code and parameters are
on record, `worded` fills in the template's translation. Where only the text is, as in an error or
an older journal, `translated` first finds its template among those of the context. It is for
display alone, and a text that fits no template is shown as it is.

A placeholder whose format names a context, as in `{cause:cause}`, holds another such text.
"""

import re
from collections.abc import Mapping
from functools import cache
from string import Formatter
from typing import Any

from tellwhy.text.language import catalogue, filled, pgettext, speaking, spoken

_CONTEXTS = re.compile(r"[a-z]{3,}(?:\|[a-z]+)*")
_NUMBER = r"-?\d[\d,.]*(?:e[-+]\d+)?"
_DEEPEST = 8  # texts within texts


def english(context: str, template: str, /, **params: Any) -> str:
    """Fill in a template in English, whatever language is spoken."""
    with speaking("en"):
        return worded(context, template, params)


def worded(context: str, template: str, params: Mapping[str, Any]) -> str:
    """Fill in a template in the language that is spoken."""

    def value(name: str, spec: str) -> str:
        if _CONTEXTS.fullmatch(spec):
            return translated(spec, str(params[name]))
        return format(params[name], spec)

    return filled(pgettext(context, template), value)


def translated(contexts: str, text: str, _depth: int = 0) -> str:
    """Translate a text that was worded in English, in one of `contexts`, such as `cause|error`."""
    if spoken() == "en" or _depth > _DEEPEST:
        return text
    for context in contexts.split("|"):
        for template in _templates(spoken(), context):
            if said := template.translate(text, _depth):
                return said
    return text


class _Template:
    def __init__(self, source: str, translation: str) -> None:
        parts = [*Formatter().parse(source)]
        self.own_text = "".join(literal for literal, *_ in parts)
        self._translation = translation
        self._within = {n: spec for _, n, spec, _ in parts if n and _CONTEXTS.fullmatch(spec or "")}
        self._opening = None if parts[0][0] else parts[0][1]
        self._pattern = re.compile(_pattern(source), re.DOTALL)

    def translate(self, text: str, depth: int) -> str | None:
        if not (match := self._pattern.fullmatch(text)):
            return None
        found = match.groupdict()
        inner = {
            name: translated(str(contexts), found[name], depth + 1)
            for name, contexts in self._within.items()
        }
        known = {name for name in inner if inner[name] != found[name]}
        # `{tool}: {cause:cause}` and `{rule:title} forbids it.` would also fit other people's text.
        if self._opening in inner.keys() - known or not (
            known or re.search("[a-z]", self.own_text)
        ):
            return None
        return filled(self._translation, lambda name, _: (found | inner)[name])


def _pattern(template: str) -> str:
    """A value ends where the next words first follow, for good, so matching takes linear time."""
    parts = [*Formatter().parse(template)]
    after = [re.escape(literal) for literal, *_ in parts[1:]] + [""]
    fields = [(name, spec) for _, name, spec, _ in parts if name]
    pattern, seen = re.escape(parts[0][0]), set()
    for at, (name, spec) in enumerate(fields):
        value = ".*?"
        if spec and not _CONTEXTS.fullmatch(spec):
            value = _NUMBER
        elif spec and after[at] == re.escape(" "):  # all but the last sentence
            value = r".*\."
        group = f"(?P={name})" if name in seen else f"(?P<{name}>{value})"
        end = r"\Z" if at == len(fields) - 1 else ""
        pattern += f"(?>{group}{after[at]}{end})"
        seen.add(name)
    return pattern


@cache
def _templates(language: str, context: str) -> list[_Template]:
    """Return those of a context, the most specific first."""
    templates = [
        _Template(source, entry.msgstr or entry.msgstr_plural[0])
        for entry in catalogue(language)
        if entry.msgctxt == context and entry.translated()
        for source in filter(None, (entry.msgid, entry.msgid_plural))
    ]
    return sorted(templates, key=lambda template: -len(template.own_text))
