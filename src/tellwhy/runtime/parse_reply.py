"""Parse a model's reply: its calls, its stated reasons, and its answer or structured output."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ValidationError

from tellwhy.events.event import without_empty
from tellwhy.events.explanation import FIELDS, WHY, Explanation
from tellwhy.events.kinds import Decision
from tellwhy.events.model_protocol import ProposedCall, Reply, Request
from tellwhy.models import answer_why
from tellwhy.runtime.votes import Candidate, measured
from tellwhy.text.display import clip, describe_error
from tellwhy.text.json_repair import check_depth, read_json
from tellwhy.text.json_text import Json, as_text, dumps, rough_tokens
from tellwhy.text.language import NP_
from tellwhy.text.placeholders import unmasked, unmasked_text
from tellwhy.text.recorded import english
from tellwhy.tools.signature import InvalidArguments

_NAMESPACES = ("functions", "function", "tools", "tool", "default_api")
_FENCED = re.compile(r"```[\w-]*\n(.*?)```", re.DOTALL)
_IN_JSON = NP_("notice", "Reply with only JSON that fits the schema.")
_CUT = "The reply was cut off at the token limit before the arguments were complete (truncated)."


def read_decision(reply: Reply, measures: Json, request: Request) -> Candidate:
    kept, tools = FIELDS[request.explain], [tool.name for tool in request.tools]
    text, written = answer_why.split(reply.text, request)
    if written is not None:
        reply = replace(reply, text=text)
    why = None if reply.calls else _answers_why(written)
    proposed = () if reply.finish == "refused" else reply.calls
    # Our own ids: providers repeat or omit theirs, and some accept only nine letters and digits.
    calls = [
        {"id": f"c{request.step:05}{number:03}", **_read_call(call, tools, kept)}
        for number, call in enumerate(proposed, 1)
    ]
    for read, call in zip(calls, proposed, strict=True):
        if call.id:
            read["provider_id"] = call.id
    stated = read_why(why) if why else combine([call.get("explanation", {}) for call in calls])
    given = reply.explanation
    found = {name: value for name, value in given.items() if name in kept} if given else {}
    explanation: Json = {**stated, **found}
    answered = reply.finish == "stop" and reply.text.strip()
    facts = without_empty(
        action=", ".join([call["tool"] for call in calls]) or ("answer" if answered else "none"),
        finish=reply.finish,
        confidence=stated.get("confidence"),
        confidence_method=stated.get("confidence_method"),
        explain_tokens=_explain_tokens(reply, [why, *(call.get("why") for call in calls)]),
        uncounted_tokens=reply.usage.uncounted_tokens,
    )
    confidence = explanation.pop("confidence", None)
    method = explanation.pop("confidence_method", None)
    if "confidence" in found:
        facts = measured(facts, confidence, method)
    if len(calls) == 1:
        calls[0].pop("explanation", None)  # it is the step's
    body = without_empty(
        text=reply.text,
        calls=calls,
        explanation=explanation,
        why=None if request.output else why,
        repairs=list(reply.repairs),
        opaque=reply.opaque,
        raw=reply.raw,
    )
    return Candidate(reply, Decision.of(facts | measures, body).among(tools))


def _answers_why(written: Any) -> Json | None:
    """Take plain words as the reason. Broken JSON is no reason."""
    why = _decoded(written, dict) if isinstance(written, str) else written
    if isinstance(why, dict):
        with suppress(ValueError):
            check_depth(why)
            return why
    words = _text(written)
    return {"reason": words} if words and not words.startswith("{") else None


def _explain_tokens(reply: Reply, whys: list[Json | None]) -> int | None:
    asked = reply.usage.explain_tokens
    return asked and asked + sum(rough_tokens(why) for why in whys if why)


def _read_call(call: ProposedCall, tools: Collection[str], kept: Collection[str]) -> Json:
    name = _tool_meant(call.tool, tools)
    repairs = []
    if name != call.tool:
        given = repr(clip(call.tool, 128))
        repairs.append(english("repair", "read the name {given} as {name}", given=given, name=name))
    try:
        arguments = _read_arguments(call, repairs)
    except ValueError as error:
        problem = _CUT if call.cut else f"The arguments could not be read: {error}."
        return without_empty(tool=name, problem=problem, cut=call.cut or None, opaque=call.opaque)
    if WHY not in arguments:
        return without_empty(tool=name, arguments=arguments, repairs=repairs, opaque=call.opaque)
    why = arguments[WHY]
    why = (_decoded(why, dict) or why) if isinstance(why, str) else why
    return without_empty(
        tool=name,
        arguments={key: value for key, value in arguments.items() if key != WHY},
        why=why if kept and isinstance(why, dict) else None,
        explanation={key: value for key, value in read_why(why).items() if key in kept},
        repairs=repairs,
        opaque=call.opaque,
    )


def _tool_meant(name: str, tools: Collection[str]) -> str:
    """Drop a known prefix from a name. One that is merely close could be the wrong tool."""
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
    for layer in range(3):
        if isinstance(value, str):
            value, repaired = read_json(value) if value.strip() else ({}, [])
            if layer == 1:
                repairs.append(NP_("repair", "decoded JSON that was encoded twice"))
            repairs += repaired
    check_depth(value)
    if value is None or value == []:
        return {}
    if not isinstance(value, dict):
        raise ValueError(f"they must be a JSON object, not {clip(as_text(value), 60)}")
    return value


def read_why(why: Any) -> Explanation:
    if isinstance(why, str):
        why = _decoded(why, dict) or {"reason": why}
    explanation = Explanation()
    if not isinstance(why, dict):
        return explanation
    if reason := _text(why.get("reason")):
        explanation |= {"reason": reason, "reason_method": "stated"}
    if (confidence := _probability(why.get("confidence"))) is not None:
        explanation |= {"confidence": confidence, "confidence_method": "self_report"}
    if others := _texts(why.get("alternatives")):
        explanation["alternatives"] = [{"action": other} for other in others]
        explanation["alternatives_method"] = "stated"
    if understanding := _text(why.get("understanding")):
        explanation["understanding"] = understanding
    if plan := _texts(why.get("plan")):
        explanation["plan"] = plan
    return explanation


def combine(parts: Sequence[Explanation]) -> Explanation:
    """Join the explanations of a step's calls. It is as sure as its least sure call."""
    if len(parts) == 1:
        return parts[0].copy()
    whole = Explanation()
    for part in reversed(parts):
        whole |= part
    if reasons := dict.fromkeys(part["reason"] for part in parts if "reason" in part):
        whole["reason"] = " ".join(reasons)
    if others := [other for part in parts for other in part.get("alternatives", ())]:
        whole["alternatives"] = others
    if parts and all("confidence" in part for part in parts):
        whole["confidence"] = min(part["confidence"] for part in parts)
    else:
        whole.pop("confidence", None)
        whole.pop("confidence_method", None)
    return whole


def _probability(value: Any) -> float | None:
    """Read a share or a percentage. A bare 8 or 80 has no known scale, so it is missing."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    return number if 0 <= number <= 1 else None


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ""


def _texts(value: Any) -> list[str]:
    if isinstance(value, str):
        decoded = _decoded(value, list)
        value = [value] if decoded is None else decoded
    items = value if isinstance(value, list) else ()
    return [text for item in items if item is not None and (text := as_text(item).strip())]


def _decoded(text: str, kind: type) -> Any:
    try:
        value = read_json(text)[0]
    except ValueError:
        return None
    return value if isinstance(value, kind) else None


class NoAnswer(Exception):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


def read_answer(reply: Reply, output: type[BaseModel] | None, originals: Mapping[str, str]) -> Any:
    """Return the answer, unmasked: the text, or JSON that fits `output`."""
    if reply.finish == "length":
        raise NoAnswer(
            NP_("notice", "The reply was cut off at the token limit."),
            NP_("notice", "Answer again, more briefly."),
        )
    if not reply.text.strip():
        raise NoAnswer(
            NP_("notice", "The reply was empty."),
            NP_("notice", "Call a tool, or give your answer."),
        )
    text = unmasked_text(reply.text, originals)
    if output is None:
        return text
    if text != reply.text:
        # A masked number is a number again, unless the schema wants a text there.
        with suppress(NoAnswer, ValueError):
            return _fitting(unmasked(json_in(reply.text), originals), output)
    try:
        value = json_in(text)
    except ValueError as error:
        raise NoAnswer(
            english("notice", "The answer is not valid JSON: {error}.", error=error), _IN_JSON
        ) from None
    return _fitting(value, output)


def _fitting(value: Any, output: type[BaseModel]) -> Any:
    try:
        output.model_validate_json(dumps(value))
    except ValidationError as error:
        problems = InvalidArguments.at((e["loc"], e["msg"]) for e in error.errors())
        raise NoAnswer(
            english("notice", "The answer does not fit its schema: {problems}.", problems=problems),
            _IN_JSON,
        ) from None
    except Exception as error:  # from a validator of the user's
        raise NoAnswer(
            english("notice", "The answer was rejected: {error}.", error=describe_error(error)),
            _IN_JSON,
        ) from None
    return value


def json_in(text: str) -> Any:
    try:
        return read_json(text)[0]
    except ValueError:
        if len(blocks := _FENCED.findall(text)) != 1:
            raise
        return read_json(blocks[0])[0]
