"""Read a call that runs a command: which programs it ran, and how it exited."""

import re
import shlex
from contextlib import suppress
from typing import Any

from tellwhy.events.steps import Call
from tellwhy.findings.tool_verbs import words_of
from tellwhy.findings.word_lists import word_lists
from tellwhy.text.json_repair import read_json

_WORDS = word_lists("commands")
_EDGE = 400  # characters at each end of a result, where its exit code may be
_LONGEST = 5_000  # characters of a command

_CODE_KEY = re.compile(r"exit_?(?:code|status)|returncode", re.IGNORECASE)
_CODE_LINE = re.compile(
    r"^[\[(<]?(?:error: )?(?:(?:the )?(?:command|process) \w+ (?:with )?)?"
    r"(?:exit(?:ed with)?[ _]?(?:code|status)|return[ _]?code|(?<=with )(?:code|status)|退出码)"
    r"[>:：= ]+(-?\d{1,9})(?:</\w+>|[.\])]*)\r?$",
    re.IGNORECASE | re.MULTILINE,
)
_OUTPUT_BEGINS = re.compile(r"^(?:output:|<output>)", re.IGNORECASE | re.MULTILINE)
_SEPARATORS = ("&&", "||", ";", "|")


def is_command(call: Call) -> bool:
    named = _WORDS["shells"].search(" ".join(words_of(call.tool)))
    return bool(named) or "command" in call.arguments or "cmd" in call.arguments


def exit_code(value: Any) -> int | None:
    """Return the exit code that a result gives in a field, or on a line of its own."""
    if isinstance(value, str) and value.startswith("{") and len(value) < 100_000:
        with suppress(ValueError):
            value = read_json(value)[0]
    if isinstance(value, str):
        return _code_in_text(value)
    if not isinstance(value, dict):
        return None
    for fields in (value, *(inner for inner in value.values() if isinstance(inner, dict))):
        for key, item in fields.items():
            if type(item) is int and _CODE_KEY.fullmatch(key):
                return item
    return None


def answered_no(call: Call, code: int | None) -> bool:
    """Tell whether its exit code is an answer, as when grep finds nothing or two files differ."""
    if code != 1 or not (parts := _simple_commands(call)):
        return False
    # What stands before an && may have failed first.
    deciding = [words for words, after in parts[:-1] if after == "&&" and words[0] != "cd"]
    return all(_is_question(words) for words in [*deciding, parts[-1][0]])


def programs(call: Call) -> list[str]:
    """Name what it runs: `pytest` for `pytest -q src`, and `npm run lint` whole."""
    found = []
    for words, _ in _simple_commands(call):
        named = [word for word in words if not word.startswith("-")]
        found.append(" ".join(named[: 3 if _WORDS["runners"].fullmatch(words[0]) else 1]))
    return found


def _is_question(words: list[str]) -> bool:
    return any(_WORDS["answer_with_1"].fullmatch(" ".join(words[:length])) for length in (1, 2))


def _code_in_text(text: str) -> int | None:
    """The output may quote other codes, so only a header's counts, or else the last."""
    head = text[:_EDGE].lstrip()
    output = _OUTPUT_BEGINS.search(head)
    if found := _CODE_LINE.search(head, 0, output.start()) if output else _CODE_LINE.match(head):
        return int(found[1])
    codes = _CODE_LINE.findall(text, max(len(text) - _EDGE, 0))
    return int(codes[-1]) if codes else None


def _simple_commands(call: Call) -> list[tuple[list[str], str]]:
    """Split its command line. Each part has its words, and the separator that follows it."""
    line = call.arguments.get("command") or call.arguments.get("cmd")
    if isinstance(line, list):  # as in ["bash", "-lc", "make test"]
        is_script = len(line) == 3 and line[1] in ("-c", "-lc")
        line = line[2] if is_script else shlex.join(map(str, line))
    if not isinstance(line, str) or len(line) > _LONGEST:
        return []
    # A line end separates commands unless it is escaped. It stays, since it also ends a comment.
    line = line.replace("\\\n", "").replace("\n", "\n; ")
    reader = shlex.shlex(line, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    try:
        tokens = [*reader, ";"]
    except ValueError:
        return []
    parts, words = [], list[str]()
    for token in tokens:
        if token in _SEPARATORS:
            if words:
                parts.append((words, token))
            words = []
        elif words:
            words.append(token)
        elif "=" not in token:  # skip NAME=value before the program
            words.append(token.rpartition("/")[2])
    return parts
