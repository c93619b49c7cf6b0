"""Tell whether a result reports a failure, for tools that return one instead of raising it.

What a lookup returns may be about a failure without being one, so there it takes more.
"""

import re
from contextlib import suppress
from typing import Any

from tellwhy.events.steps import Call, message_of
from tellwhy.findings import commands, tool_verbs
from tellwhy.findings.blame import fault_in
from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.normalize import normalize
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import Json, as_text

_WORDS = word_lists("error_results")
_OPENING = 300  # characters: an error says so early
_ENVELOPE = 6  # fields: an object with more is a record, not a report on the call

_ENDING = re.compile(r"\.(?:txt|log|csv|md|json|pdf|html|xlsx?|py)\b")
_FILE_NAME = re.compile(rf"(?<![\w-])[\w-]{{1,60}}{_ENDING.pattern}")
_TAG = re.compile(r"<(?![^\s<>]*(?:[Ff]ault|[Ee]rror))[^<>]*>")
_LOG_PREFIX = re.compile(r"^\W*(?:\d[^\]\n]{0,40}\]\W*)?")
_A_LISTING = re.compile(r"\n|(?:status|状态|标题): ?[^\d\s]")
_QUOTED = re.compile(r""""[^"\n]*"|“[^”\n]*”|(?<!\w)'[^'\n]*'(?!\w)""")

_ERROR_KEY = re.compile(r".*errors?|err|(?:err|error|failure)(?:msg|[a-z]+)|exception|fault|错误.*")
_NOT_THE_ERROR = re.compile(r".*(?:count|rate|budget|level|log|logs|url|no|code)|(?:last|no|on).*")
_CODE_KEY = re.compile(r"(?:result|response|sub|http|status|httpstatus)?code|(?:http)?status")
_ERROR_CODE_KEY = re.compile(r"(?:err|error|exit|ret|return)(?:code|no|status)|ret")
_GOOD_KEYS = ("success", "successful", "succeeded", "ok", "issuccess", "成功")
_BAD_KEYS = ("iserror", "failed", "haserror", "timedout")
_STATE_KEY = re.compile(r"(?:result|return|sub)?code|status|result|state|outcome|type|状态|结果")
_MESSAGE_KEY = re.compile(
    r".*(?:message|msg)|detail|title|reason|text|output|result|code|info|cause|issue|note|desc|tip|原因|消息|信息"
)
_NOTHING_WRONG = ("", "0", "200", "none", "null", "false", "ok", "success", "no error", "成功")


def failure_of(call: Call) -> str | None:
    """Return what went wrong with a call, whether it raised, was refused, or returned an error."""
    if not call.result or not call.result.has_value:
        return "The call failed." if call.status == "error" else None
    if call.reading[0] is not call.result:
        value = call.result.value
        if call.status == "ok":
            failed = not call.result.stated and reports_failure(call, value)
        else:
            failed = not commands.answered_no(call, commands.exit_code(value))
        call.reading = call.result, message_of(value) if failed else None
    return call.reading[1]


def reports_failure(call: Call, value: Any) -> bool:
    """Tell whether a value is an error. A tool whose name has no verb may return any text."""
    is_command, is_lookup = commands.is_command(call), tool_verbs.only_reads(call)
    # A lookup's exit code is that of the job which it looked up.
    if (is_command or not is_lookup) and (code := commands.exit_code(value)) is not None:
        return code != 0 and not commands.answered_no(call, code)
    if isinstance(value, str):
        fails = _text_fails(value, is_lookup or is_command or not tool_verbs.of_tool(call.tool))
    else:
        fails = _structure_fails(value, is_lookup or is_command, depth=0)
    return fails and not (is_lookup and _is_negative_answer(call, value))


def names_a_record(key: str) -> bool:
    return key.endswith("id") and not key.startswith(
        ("request", "trace", "correlation", "log", "debug")
    )


def _is_negative_answer(call: Call, value: Any) -> bool:
    """Tell whether a tool that is asked a question has only said no."""
    if not _WORDS["question"].search(" ".join(tool_verbs.words_of(call.tool))):
        return False
    if isinstance(value, str) and value.startswith("{") and len(value) < 100_000:
        with suppress(ValueError):
            value = read_json(value)[0]
    text = as_text(value)[: 2 * _OPENING]
    if fault_in(text) in ("outage", "access", "defect"):
        return False
    if not isinstance(value, dict):
        said = normalize(text)
        return bool(_WORDS["negative_answer"].search(said)) and not _opens_as_error(said)
    return any(
        (item is False and _WORDS["question"].search(normalize(key).replace("_", " ")))
        or (
            _STATE_KEY.fullmatch(key.lower())
            and _WORDS["negative_answer"].search(normalize(str(item)[:60]).replace("_", " "))
        )
        for key, item in value.items()
    )


def _text_fails(text: str, is_lookup: bool) -> bool:
    start = text.lstrip()[:9].lower()
    if start[:1] in ("{", "[") and len(text) < 100_000:
        with suppress(ValueError):
            return _structure_fails(read_json(text)[0], is_lookup, depth=0)
    if start.startswith(("<!doctype", "<html", "<?xml")):
        text = _TAG.sub(" ", text[: 10 * _OPENING]).strip()
    opening = text[:_OPENING].strip()
    opening = _FILE_NAME.sub("file", opening) if _ENDING.search(opening) else opening
    if is_lookup and text.count("\n", 0, 10 * _OPENING) > 3 and "Traceback" not in opening:
        return False  # a file or a log
    folded = normalize(opening)
    if _opens_as_error(folded) and _opens_as_error(_WORDS["no_trouble"].sub(" ", folded)):
        return True
    if is_lookup and (len(text) > _OPENING / 2 or _A_LISTING.search(folded)):
        return False
    # Codes are read as words: QuotaExceeded, invalid_grant.
    words = normalize(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", _QUOTED.sub("", opening)))
    words = _WORDS["no_trouble"].sub(" ", words).strip()
    first = re.split(r"[.。!;]\s|\n", words)[0]
    if _WORDS["opens_well"].match(first):
        return not is_lookup and bool(_WORDS["trouble"].search(first))
    refuses = not is_lookup and len(text) < _OPENING and _WORDS["refusal"].search(first)
    return bool(refuses or _WORDS["trouble"].search(words))


def _opens_as_error(folded: str) -> bool:
    return bool(_WORDS["opens_as_error"].match(_LOG_PREFIX.sub("", folded, 1)))


def _structure_fails(value: Any, is_lookup: bool, depth: int) -> bool:
    if isinstance(value, list) and len(value) == 1 and not is_lookup:
        value = value[0]
    if not isinstance(value, dict) or depth > 3:
        return False
    fields = {key.lower().replace("_", "").replace("-", ""): item for key, item in value.items()}
    if any(fields.get(key) in (False, "false") for key in _GOOD_KEYS) or (
        fields.get("status") is False and not is_lookup
    ):
        return True
    if any(fields.get(key) is True for key in _BAD_KEYS):
        return True
    if any(fields.get(key) is True for key in _GOOD_KEYS):
        return False
    # A record has an id of its own. In a lookup's result, its status is not the call's.
    is_record = len(fields) > _ENVELOPE or any(map(names_a_record, fields))
    if is_lookup and is_record:
        return not {"id", "status"} <= fields.keys() and _field_fails("error", fields.get("error"))
    if any(_field_fails(key, item) for key, item in fields.items()):
        return True
    return _hints_at_failure(fields, is_lookup, is_record, depth)


def _field_fails(key: str, item: Any) -> bool:
    if not item or item is True:
        return item is True and key == "error"
    said = normalize(item[:100]).replace("_", " ").strip() if isinstance(item, str) else None
    if _ERROR_CODE_KEY.fullmatch(key):
        return (str(item) if said is None else said).lstrip("0") not in _NOTHING_WRONG
    if _ERROR_KEY.fullmatch(key) and not _NOT_THE_ERROR.fullmatch(key):
        return said not in _NOTHING_WRONG
    if _CODE_KEY.fullmatch(key) and re.fullmatch(r"[45]\d\d(?:\d\d)?|-\d+", str(item)):
        return True
    return bool(
        said and _STATE_KEY.fullmatch(key) and len(said) < 60 and _WORDS["bad_state"].search(said)
    )


def _states(fields: Json) -> set[str]:
    """Return the statuses. 0 means yes in some APIs and no in others, so only a code's counts."""
    return {
        str(item).lower()
        for key, item in fields.items()
        if isinstance(item, int | str) and _STATE_KEY.fullmatch(key) and (item or "code" in key)
    }


def _hints_at_failure(fields: Json, is_lookup: bool, is_record: bool, depth: int) -> bool:
    outcomes = [item for key, item in fields.items() if key.endswith("ed")]
    states = _states(fields)
    if states & {"0", "200", "ok"} or any(item and type(item) in (int, list) for item in outcomes):
        return False  # with a count of what was done, it is at worst partial
    if not is_lookup and (_leads_with_no(fields) or (not is_record and any(map(_refuses, states)))):
        return True
    # A record's reason is its own, such as why the customer cancelled.
    is_record = is_record or any(state.endswith("ed") or "已" in state for state in states)
    for key, item in fields.items():
        if isinstance(item, str):
            told = key in ("message", "msg") if is_record else _MESSAGE_KEY.fullmatch(key)
            if told and _text_fails(item, is_lookup):
                return True
        elif not (is_lookup or is_record) and _structure_fails(item, is_lookup, depth + 1):
            return True
    return False


def _leads_with_no(fields: Json) -> bool:
    """Tell whether the first field says no, as in `{"cancelled": false}` or `{"rc": -1}`."""
    key, item = next(iter(fields.items()), ("", None))
    if re.search("err|fail|dry|test|live|duplicate|pending|partial|has|timed|muted", key):
        return False
    return item is False or (item == -1 and len(key) <= 6)


def _refuses(state: str) -> bool:
    words = state.replace("_", " ")
    return (
        len(state) < 40
        and not _WORDS["opens_well"].match(words)
        and bool(_WORDS["refused"].search(words))
    )
