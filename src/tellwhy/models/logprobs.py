"""A confidence from token probabilities, where a server gives them for what was decided.

OpenAI gives them for text alone. A server such as vLLM gives them for a call's tokens too.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tellwhy.events.explanation import WHY, Explanation
from tellwhy.events.model_protocol import ProposedCall
from tellwhy.models.answer_why import OPENING
from tellwhy.models.prompt import wire_name
from tellwhy.text.json_text import flatten


def from_logprobs(logprobs: Any, calls: Sequence[ProposedCall]) -> Explanation | None:
    """Measure calls by their least likely name or value, and a text by its average token."""
    try:
        tokens = [(str(one["token"]), min(float(one["logprob"]), 0)) for one in logprobs["content"]]
        logprob = _lowest_logprob(tokens, calls) if calls else _mean_logprob(tokens)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    if math.isnan(logprob):
        return None
    return {"confidence": round(math.exp(logprob), 4), "confidence_method": "logprob"}


def _mean_logprob(tokens: list[tuple[str, float]]) -> float:
    """Leave out the explanation that may follow an answer."""
    text = "".join(token for token, _ in tokens)
    if (start := max(text.rfind(OPENING), text.rfind(f'"{WHY}"'))) > 0:
        tokens = tokens[: bisect_right([*accumulate(len(token) for token, _ in tokens)], start)]
    return sum(p for _, p in tokens) / len(tokens)


def _lowest_logprob(tokens: list[tuple[str, float]], calls: Sequence[ProposedCall]) -> float:
    """Find the calls' lowest log probability. Raises `ValueError` if the tokens lack one."""
    text = "".join(token for token, _ in tokens)
    ends = list(accumulate(len(token) for token, _ in tokens))
    at, least = max(text.rfind("</think>"), 0), 0.0

    def take(before: str, wanted: str, at: int, *, prose: bool = False) -> int:
        nonlocal least
        if not (match := re.compile(before).search(text, at)):
            raise ValueError(wanted)
        start = text.index(wanted, match.end())
        end = start + len(wanted)
        logprob = [p for _, p in tokens[bisect_right(ends, start) : bisect_left(ends, end) + 1]]
        # Free text has many right wordings, so its least likely token says little.
        least = min(least, sum(logprob) / len(logprob) if prose else min(logprob))
        return end

    for call in calls:
        tool = wire_name(call.tool)
        at = take(rf"""(?:"name":\s*"|=|>|\[)(?={re.escape(tool)})""", tool, at)
        given = (
            json.loads(call.arguments or "{}")
            if isinstance(call.arguments, str)
            else call.arguments
        )
        reached: dict[str, int] = {}  # by name, since the items of a list follow one another
        for path, value in flatten({k: v for k, v in dict(given or {}).items() if k != WHY}):
            name = re.sub(r"\[\d+\]", "", path).rpartition(".")[2]
            written = json.dumps(value, ensure_ascii=False).strip('"')
            before = "" if name in reached and path[-1:] == "]" else rf"{re.escape(name)}[\"'>=]"
            if written:
                prose = len(written.split()) > 4
                reached[name] = take(before, written, reached.get(name, at), prose=prose)
    return least
