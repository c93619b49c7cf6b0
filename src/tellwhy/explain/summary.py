"""What a reader needs first of a run or a conversation: asked, changed, stopped, where to look.

It is data, worked out from the turns' reports.
"""

from collections.abc import Iterator, Sequence

from tellwhy.text.json_text import Json
from tellwhy.text.tokenize import keywords

_ENOUGH_WORDS = 5  # to be more than a greeting
_MOST_MESSAGES = 3
_HELD = ("blocked", "denied", "waiting")
# What a reader is sent to, the most pressing first. A kind of finding that is not named here
# stands in the place of "finding".
_ORDER = (
    *("waiting", "blamed", "untrusted_source", "false_success", "invented_argument", "finding"),
    *("ended", "unknown_outcome", "disagrees", "would_stop", "blocked", "low_confidence"),
)


def summarise(turns: Sequence[Json]) -> Json:
    calls = [one for turn in turns for one in _calls(turn, turn["turn"])]
    writes = [(place, call) for place, call in calls if _writes(call)]
    pointers = [one for turn in turns for one in _pointers(turn, turn["turn"])]
    pointers += filter(None, (_pointer_at(place, call) for place, call in calls))
    by_name = (call["tool"] for _, call in calls if call["reads"] and call["effect"] != "read")
    return {
        "asked": _opening([text for turn in turns for text in _user_messages(turn)]),
        "changed": [_entry(*one) for one in writes if _took_effect(one[1])],
        "may_have_changed": [_entry(*one) for one in writes if _is_unsure(one[1])],
        "failed": [_entry(*one) for one in writes if _failed(one[1])],
        "stopped": [_entry(*one) for one in calls if _is_held(one[1])],
        "reads_by_name": [*dict.fromkeys(by_name)],
        "look_at": min(pointers, key=_rank, default=None),
    }


def _user_messages(run: Json) -> list[str]:
    later = (one for step in run["steps"] for one in step["heard"] if one["role"] == "user")
    return [*dict.fromkeys(filter(None, [run["prompt"], *(one["text"] for one in later)]))]


def _opening(messages: list[str]) -> list[str]:
    """Return the first message, and after a mere "Hello" the next."""
    for count in range(1, _MOST_MESSAGES):
        if len(keywords(" ".join(messages[:count])[:2000])) >= _ENOUGH_WORDS:
            return messages[:count]
    return messages[:_MOST_MESSAGES]


def _place(run: Json, turn: int | None, step: int | None) -> Json:
    return {"run_id": run["id"], "agent": run["agent"], "turn": turn, "step": step}


def _calls(run: Json, turn: int | None) -> Iterator[tuple[Json, Json]]:
    """Yield its calls, with a sub-agent's own. Those that a fork inherited were not its doing."""
    for step in run["steps"]:
        for call in step["calls"]:
            if call["child"]:
                yield from _calls(call["child"], turn)
            elif not call["inherited"]:
                yield _place(run, turn, step["step"]), call


def _writes(call: Json) -> bool:
    return not (call["reads"] or call["question"] or call["stubbed"] or call["replaced"])


def _took_effect(call: Json) -> bool:
    return call["status"] == "ok" and not call["failure"]


def _is_unsure(call: Json) -> bool:
    return call["status"] in ("unknown", "running") or (call["unsure"] and call["status"] != "ok")


def _failed(call: Json) -> bool:
    """A call that was invalid may have named no tool at all, so it is no write that failed."""
    return call["status"] in ("ok", "error") and not (_took_effect(call) or _is_unsure(call))


def _is_held(call: Json) -> bool:
    return call["status"] in _HELD and not call["question"]


def _entry(place: Json, call: Json) -> Json:
    asked = call["asked"] or {}
    rule = call["rule"] if call["status"] == "blocked" else asked.get("rule")
    said = {name: call[name] for name in ("tool", "arguments", "status")}
    approved = [one["answer"] for one in call["answers"][-1:]] == ["approved"]
    return place | said | {"rule": rule, "failure": call["failure"], "approved": approved}


def _pointers(run: Json, turn: int | None, *, is_child: bool = False) -> Iterator[Json]:
    """Yield the places in a run that deserve a look, each with what the record says of it."""

    def at(step: int | None, about: str, text: str | None) -> Json:
        return _place(run, turn, step or None) | {"about": about, "text": text}

    cause = {"code": run["cause_code"], "params": run["cause_params"]}
    if run["approval"] and not is_child:
        yield at(run["step_count"], "waiting", run["cause"]) | cause
    elif run["status"] in ("failed", "stopped") and not is_child:
        yield at(run["step_count"], "ended", run["cause"]) | cause
    if (root := (run["reflection"] or {}).get("root_cause")) and root["method"] == "person":
        yield at(root["step"], "blamed", root["description"]) | _coded(root)
    for step, latest in {one["step"]: one for one in run["feedback"]}.items():
        if step and not latest["good"]:
            yield at(step, "blamed", latest["note"])
    for finding in run["findings"]:
        said = at(finding["step"], finding["kind"], finding["message"])
        yield said | _coded(finding) | _how_known(finding)
    for step in run["steps"]:
        if step["tested"] and step["tested"]["agrees"] is False:
            yield at(step["step"], "disagrees", step["tested"]["causes"][0]["text"])
        for child in filter(None, (call["child"] for call in step["calls"])):
            yield from _pointers(child, turn, is_child=True)


def _coded(said: Json) -> Json:
    return {key: said[key] for key in ("code", "params") if key in said}


def _how_known(finding: Json) -> Json:
    return {"method": "reviewed"} if finding["method"] == "reviewed" else {}


def _pointer_at(place: Json, call: Json) -> Json | None:
    if call["status"] == "blocked":
        return place | {"about": "blocked", "text": call["rule_reason"]}
    if call["would_be"]:
        return place | {"about": "would_stop", "text": call["would_reason"]}
    if _writes(call) and _is_unsure(call):
        return place | {"about": "unknown_outcome", "text": call["tool"]}
    return None


def _rank(pointer: Json) -> int:
    return _ORDER.index(pointer["about"] if pointer["about"] in _ORDER else "finding")
