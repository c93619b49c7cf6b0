"""Turn a model's reply into a decision event: its calls made readable, and its explanation."""

from collections.abc import Collection
from typing import Any

from tellwhy.core.events import present
from tellwhy.core.explanation import FIELDS, WHY
from tellwhy.core.facts import content_in_body
from tellwhy.core.jsontext import Json, as_text, rough_tokens
from tellwhy.core.lenient import check_depth, read_json
from tellwhy.core.model import ProposedCall, Reply, Request
from tellwhy.core.wording import clip
from tellwhy.runtime.stated import combine, read_why
from tellwhy.runtime.voting import Ballot, measured

_NAMESPACES = ("functions", "function", "tools", "tool", "default_api")
_CUT = "The reply was cut off at the token limit before the arguments were complete (truncated)."


def read_decision(reply: Reply, measures: Json, request: Request) -> Ballot:
    kept, tools = FIELDS[request.explain], [tool.name for tool in request.tools]
    proposed = () if reply.finish == "refused" else reply.calls
    # Our own ids: providers repeat or omit theirs, and some accept only nine letters and digits.
    calls = [
        {"id": f"c{request.step:05}{number:03}", **_read_call(call, tools, kept)}
        for number, call in enumerate(proposed, 1)
    ]
    stated = combine([call.get("explanation", {}) for call in calls])
    given = reply.explanation
    found = {name: value for name, value in given.items() if name in kept} if given else {}
    explanation: Json = {**stated, **found}
    answered = reply.finish == "stop" and reply.text.strip()
    facts = present(
        action=", ".join([call["tool"] for call in calls]) or ("answer" if answered else "none"),
        finish=reply.finish,
        confidence=stated.get("confidence"),
        confidence_method=stated.get("confidence_method"),
        explain_tokens=_explain_tokens(reply, calls),
    )
    confidence = explanation.pop("confidence", None)
    method = explanation.pop("confidence_method", None)
    if "confidence" in found:
        facts = measured(facts, confidence, method)
    if len(calls) == 1:
        calls[0].pop("explanation", None)  # it is the step's
    body = present(
        text=reply.text,
        calls=calls,
        explanation=explanation,
        repairs=list(reply.repairs),
        opaque=reply.opaque,
        raw=reply.raw,
    )
    return Ballot(reply, *content_in_body(facts | measures, body, tools))


def _explain_tokens(reply: Reply, calls: list[Json]) -> int | None:
    asked = reply.usage.explain_tokens
    return asked and asked + sum(rough_tokens(call["why"]) for call in calls if "why" in call)


def _read_call(call: ProposedCall, tools: Collection[str], kept: Collection[str]) -> Json:
    name = _tool_meant(call.tool, tools)
    repairs = [] if name == call.tool else [f"read the name {clip(call.tool, 128)!r} as {name}"]
    try:
        arguments = _read_arguments(call, repairs)
    except ValueError as error:
        problem = _CUT if call.cut else f"The arguments could not be read: {error}."
        return present(tool=name, problem=problem, cut=call.cut or None, opaque=call.opaque)
    if WHY not in arguments:
        return present(tool=name, arguments=arguments, repairs=repairs, opaque=call.opaque)
    why = arguments[WHY]
    return present(
        tool=name,
        arguments={key: value for key, value in arguments.items() if key != WHY},
        why=why if kept and isinstance(why, dict) else None,
        explanation={key: value for key, value in read_why(why).items() if key in kept},
        repairs=repairs,
        opaque=call.opaque,
    )


def _tool_meant(name: str, tools: Collection[str]) -> str:
    """Only a known prefix is dropped. A name that is merely close could be the wrong tool."""
    if name in tools:
        return name
    for separator in ".:/":
        namespace, _, rest = name.strip().partition(separator)
        if namespace in _NAMESPACES and rest in tools:
            return rest
    return clip(name, 128) or "unnamed"


def _read_arguments(call: ProposedCall, repairs: list[str]) -> Json:
    value: Any = call.arguments
    blank = value is None or (isinstance(value, str) and not value.strip())
    # Text that closes its own object is whole. Anything else in a cut reply may not be.
    if call.cut and (blank or not isinstance(value, str)):
        raise ValueError(_CUT)
    if blank:
        return {}
    for layer in range(3 * isinstance(value, str)):
        if isinstance(value, str):
            value, repaired = read_json(value) if value.strip() else ({}, [])
            repairs += ["decoded JSON that was encoded twice"] * (layer == 1) + repaired
    check_depth(value)
    if value is None or value == []:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"they must be a JSON object, not {clip(as_text(value), 60)}")
    return value
