"""Read what a model says about its own call. Whatever cannot be read is missing, never guessed."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from tellwhy.core.explanation import Explanation
from tellwhy.core.jsontext import as_text
from tellwhy.core.lenient import read_json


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
    """One explanation for a step's calls. The step is as sure as its least sure call."""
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
    """A bare 8 or 80 has no known scale, so it counts as missing."""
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
