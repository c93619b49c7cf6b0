"""Put into words what a check records of its rules: values, sums and functions' answers."""

from collections.abc import Iterator
from typing import Any

from tellwhy.text.display import shorten, step_of
from tellwhy.text.json_text import Json, dumps


def grounds(check: Json, rule: str | None) -> list[tuple[str, str]]:
    """Return labelled sentences. `check` has `matched` and `limits`, and `rule` is what decided."""
    limits = {one["rule"]: one for one in check["limits"]}
    lines = []
    for match in sorted(check["matched"], key=lambda one: one["rule"] != rule):
        values = "; ".join(_values(match))
        if match["rule"] != rule:
            log_only = ", log only" if "mode" in match else ""
            also = f"rule {match['rule']} ({match['then']}{log_only})"
            why = match.get("error") or values
            lines.append(("Also", f"{also}: {why}" if why else also))
        elif values:
            lines.append(("Because", values))
    passed = {match["rule"] for match in check["matched"]}
    lines += [("Limit", _limit(one, name in passed)) for name, one in limits.items()]
    return lines + [("Function", _answer(one)) for one in check.get("functions", ())]


def _values(match: Json) -> Iterator[str]:
    """Values from one result stand together, so that it is named once."""
    groups: dict[object, list[Json]] = {}
    for at, one in enumerate(match.get("values", ())):
        groups.setdefault(dumps(one["from"]) if "from" in one else at, []).append(one)
    for group in groups.values():
        said = " and ".join(f"{one['expression']} was {_literal(one['value'])}" for one in group)
        if not (place := group[0].get("from")):
            yield said
        elif "step" in place:
            yield f"{said}, from {step_of(place)} ({place['tool']})"
        else:
            yield f"{said}, from an earlier call of {place['tool']}"


def _limit(limit: Json, passed: bool) -> str:
    window = f"in the last {limit['within']}" if "within" in limit else "so far"
    outcome = "would pass" if passed else "stays within"
    used, more, most = (f"{limit[name]:,}" for name in ("used", "amount", "max"))
    return f"{limit['rule']}: {used} used {window}, and {more} more {outcome} {most}"


def _answer(answer: Json) -> str:
    made = f"{answer['function']}({', '.join(map(_literal, answer['arguments']))})"
    if "error" in answer:
        return f"{made} failed: {shorten(answer['error'], 200)}"
    return f"{made} gave {_literal(answer['value'])}"


def _literal(value: Any) -> str:
    """Write a value as a condition would."""
    return (
        f"'{shorten(value, 200)}'"
        if isinstance(value, str)
        else shorten(dumps(value, spaced=True), 200)
    )
