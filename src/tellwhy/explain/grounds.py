"""Put into words what a check records of its rules: values, sums and functions' answers."""

from collections.abc import Iterator
from typing import Any

from tellwhy.explain.wording import status_word
from tellwhy.text.display import shorten, step_of
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import L_, _, pgettext


def grounds(check: Json, rule: str | None) -> list[tuple[str, str]]:
    """Return labelled sentences. `check` has `matched` and `limits`, and `rule` is what decided."""
    limits = {one["rule"]: one for one in check["limits"]}
    is_the_users = any(one["rule"] == rule and one["then"] == "confirm" for one in check["matched"])
    lines = []
    for match in sorted(check["matched"], key=lambda one: one["rule"] != rule):
        values = _("; ").join(_values(match))
        if match["rule"] != rule:
            named = {"rule": match["rule"], "verdict": status_word(match["then"])}
            also = _("rule {rule} ({verdict})", **named)
            if match["then"] == "confirm" and not is_the_users:
                also = _("rule {rule} ({verdict}, overruled: the user was not asked)", **named)
            if "mode" in match:
                also = _("rule {rule} ({verdict}, log only)", **named)
            why = match.get("error") or values
            lines.append((L_("Also"), _("{what}: {said}", what=also, said=why) if why else also))
        elif values:
            lines.append((L_("Because"), values))
    passed = {match["rule"] for match in check["matched"]}
    lines += [(L_("Limit"), _limit(one, name in passed)) for name, one in limits.items()]
    return lines + [(L_("Function"), _answer(one)) for one in check.get("functions", ())]


def _values(match: Json) -> Iterator[str]:
    """Values from one result stand together, so that it is named once."""
    groups: dict[object, list[Json]] = {}
    for at, one in enumerate(match.get("values", ())):
        groups.setdefault(dumps(one["from"]) if "from" in one else at, []).append(one)
    for group in groups.values():
        said = pgettext("values", " and ").join(
            _(
                "{expression} was {value}",
                expression=one["expression"],
                value=_literal(one["value"]),
            )
            for one in group
        )
        if not (place := group[0].get("from")):
            yield said
        elif "step" in place:
            yield _(
                "{said}, from {step} ({tool})", said=said, step=step_of(place), tool=place["tool"]
            )
        else:
            yield _("{said}, from an earlier call of {tool}", said=said, tool=place["tool"])


def _limit(limit: Json, passed: bool) -> str:
    sums = limit | {name: f"{limit[name]:,}" for name in ("used", "amount", "max")}
    spent = (
        _("{used} used in the last {within}", **sums)
        if "within" in limit
        else _("{used} used so far", **sums)
    )
    if passed:
        return _("{rule}: {spent}, and {amount} more would pass {max}", spent=spent, **sums)
    return _("{rule}: {spent}, and {amount} more stays within {max}", spent=spent, **sums)


def _answer(answer: Json) -> str:
    made = f"{answer['function']}({', '.join(map(_literal, answer['arguments']))})"
    if "error" in answer:
        return _("{call} failed: {error}", call=made, error=shorten(answer["error"], 200))
    return _("{call} gave {value}", call=made, value=_literal(answer["value"]))


def _literal(value: Any) -> str:
    """Write a value as a condition would."""
    return (
        f"'{shorten(value, 200)}'"
        if isinstance(value, str)
        else shorten(dumps(value, spaced=True), 200)
    )
