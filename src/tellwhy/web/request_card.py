"""What the card of an open request shows."""

import re
from collections.abc import Iterator
from dataclasses import asdict

from tellwhy.cel.parser import ConditionError, Node, parse
from tellwhy.events.approvers import Signer, refusal
from tellwhy.events.context import schema_in
from tellwhy.events.pending import Approval, unmasked_approval
from tellwhy.events.state import RunState
from tellwhy.gate.inbox import requests_of
from tellwhy.storage.store import Store
from tellwhy.text.json_text import Json, as_text
from tellwhy.text.language import _
from tellwhy.tools.coercion import choices_in
from tellwhy.web.visitor import known_as

_MOST_CHOICES = 12


def card(run: RunState, approval: Approval) -> Json:
    """Add to an approval of this run its fixed choices, and why the visitor may not give it."""
    approval = unmasked_approval(run, approval)
    signer = known_as() or Signer("", "shared_token")
    fields = schema_in(run.manifest, approval.tool).get("properties", {})
    is_question = approval.kind == "question"
    replies, is_closed = _replies(run, approval.step) if is_question else ({}, False)
    return asdict(approval) | {
        "refusal": str(refusal(approval.matched, signer, approval.user) or ""),
        "replies": replies,
        "takes_text": not is_closed,
        "options": {name: _options(schema) for name, schema in fields.items()},
    }


def cards_of_team(store: Store, run: RunState) -> list[Json]:
    """Return the open requests of a run and of its children."""
    return [card(one, asked) for one in run.team() for asked in requests_of(store, one)]


def _options(schema: Json | bool) -> list[str]:
    """List the values of an argument that has only a few."""
    if not isinstance(schema, dict):
        return []
    values = [True, False] if schema.get("type") == "boolean" else choices_in(schema) or []
    return [*map(as_text, values)] if len(values) <= _MOST_CHOICES else []


def _replies(run: RunState, step: int) -> tuple[dict[str, str], bool]:
    """Return the replies that a workflow looks for, with labels, and whether it takes no other."""
    decision = run.steps[step - 1].decision
    if decision and decision.via == "person":
        return {"retry": _("Retry"), "skip": _("Skip"), "end": _("End the run")}, True
    states = run.manifest.get("workflow", {}).get("states", {})
    routes = _field(states.get(decision and decision.state), "next")
    conditions = (_field(one, "when") for one in (routes if isinstance(routes, list) else [routes]))
    words = [word for one in conditions if isinstance(one, str) for word in _compared_texts(one)]
    return {word: word for word in words[:_MOST_CHOICES]}, False


def _field(written: object, key: str) -> object:
    """A workflow's keys may be in any letter case."""
    pairs = written.items() if isinstance(written, dict) else ()
    return next((value for name, value in pairs if name.lower() == key), None)


def _compared_texts(condition: str) -> Iterator[str]:
    """Yield the texts that a condition compares the reply with, as in `result in ['a', 'b']`."""
    if wrapped := re.fullmatch(r"\$\{\{(.*)\}\}", condition.strip(), re.DOTALL):
        condition = wrapped[1]
    try:
        tree = parse(condition)
    except ConditionError:  # masking may have changed it, and the reply can still be typed
        return
    for node in tree.walk():
        if node.kind == "call" and node.value in ("==", "in") and any(map(_is_reply, node.parts)):
            others = (
                one
                for part in node.parts
                for one in (part.parts if part.kind == "list" else [part])
            )
            texts = (one.value for one in others if one.kind == "literal")
            yield from (one for one in texts if isinstance(one, str) and one.strip())


def _is_reply(node: Node) -> bool:
    if node.kind == "call" and node.value in ("lowerAscii", "upperAscii", "trim"):
        return _is_reply(node.parts[0])
    return node.kind == "name" and node.value == "result"
