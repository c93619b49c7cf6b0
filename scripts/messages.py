"""Print the messages that the Chinese catalogue lacks, as entries to fill in."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import polib
from babel.messages.extract import extract_from_dir

from tellwhy.explain.wording import VOCABULARY
from tellwhy.text.display import count
from tellwhy.text.language import catalogue

SOURCE = Path(__file__).parent.parent / "src/tellwhy"
_METHODS = [("web/templates/**.html", "jinja2")]
_OPTIONS = {
    "web/templates/**.html": {"silent": "false", "trimmed": "true", "newstyle_gettext": "true"}
}

Message = tuple[str | None, str, str]  # its context, its text, and any plural


@cache
def in_source() -> dict[tuple[str | None, str], polib.POEntry]:
    found = {}
    for file, (context, one, other) in _everywhere():
        plural = {"msgid_plural": other, "msgstr_plural": {0: ""}} if other else {}
        entry = polib.POEntry(msgctxt=context, msgid=one, tcomment=file, **plural)
        found.setdefault((context, one), entry)
    return found


def translated() -> list[polib.POEntry]:
    return catalogue("zh").translated_entries()


def missing() -> list[polib.POEntry]:
    known = {(entry.msgctxt, entry.msgid) for entry in translated()}
    return [entry for key, entry in in_source().items() if key not in known]


def _everywhere() -> Iterator[tuple[str, Message]]:
    for context, words in VOCABULARY.items():
        yield from (("explain/wording.py", (context, word, "")) for word in words)
    for path in sorted(SOURCE.rglob("*.py")):
        yield from ((path.relative_to(SOURCE).as_posix(), one) for one in _in_python(path))
    for file, _, message, _, context in extract_from_dir(SOURCE, _METHODS, _OPTIONS):
        one, other, *_ = (message, "") if isinstance(message, str) else (*message, "")
        yield file, (context, one, other)


def _in_python(path: Path) -> Iterator[Message]:
    """Read the syntax tree, since Babel's keywords cannot imply a context or a plural."""
    text = path.read_text("utf-8")
    if not re.search(r"\b(?:language|recorded|display|wording)\b", text):
        return
    calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda node: node.lineno):
        texts = [one.value if isinstance(one, ast.Constant) else None for one in call.args]
        match getattr(call.func, "id", None), texts:
            case "_" | "N_", [str(message)]:
                yield None, message, ""
            case "L_", [str(message)]:
                yield "label", message, ""
            case "pgettext" | "NP_" | "english", [str(context), str(message)]:
                yield context, message, ""
            case "ngettext", [str(one), str(other), _]:
                yield None, one, other
            case "count" | "counted", [_, str(noun)]:
                yield _counted(noun)


def _counted(noun: str) -> Message:
    one, other = ("{count:,}" + count(number, noun)[1:] for number in (1, 2))
    return "count", one, other


if __name__ == "__main__":
    print(*missing(), sep="\n")
