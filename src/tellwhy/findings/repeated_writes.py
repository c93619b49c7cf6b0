"""Find the same write made twice."""

from collections.abc import Hashable, Iterator

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings import commands, tool_verbs
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.quote import quoted_with_result
from tellwhy.findings.repetition import identity
from tellwhy.findings.unrecovered_error import targets


def repeated_writes(state: RunState) -> Iterator[Finding]:
    """Find each write that succeeded again with the same arguments, once.

    Another write to the same thing in between may have undone the first, and a user who has spoken
    since may have asked for it.
    """
    latest: dict[str, dict[Hashable, Call]] = {}  # by what they act on
    reported: set[Hashable] = set()
    for step in state.steps:
        for call in filter(_changed_something, step.calls):
            key, target = identity(call), "".join(targets(call)[:1])
            known = latest.get(target, {})
            if key in known and key not in reported and _must_not_repeat(call):
                reported.add(key)
                yield _finding(state, known[key], call)
            # Calls of one step were chosen together, so none of them undoes another.
            if key not in known and any(one.step < call.step for one in known.values()):
                known = {}
            known.setdefault(key, call)
            latest[target] = known
        if any(message.role == "user" for message in step.heard):
            latest.clear()


def _changed_something(call: Call) -> bool:
    made = call.status == "ok" and call.intent and call.intent.has_arguments and not call.stubbed
    return bool(made) and not (tool_verbs.only_reads(call) or failure_of(call))


def _must_not_repeat(call: Call) -> bool:
    """`write` is only a default, so without a declaration the tool's name has to be an action."""
    assert call.intent
    if call.intent.effect == "idempotent" or call.child or commands.is_command(call):
        return False
    words = tool_verbs.words_of(call.tool)
    return call.intent.declared_write or (
        any(map(tool_verbs.is_action, words)) and not {"run", "execute", "status"} & {*words}
    )


def _finding(state: RunState, first: Call, again: Call) -> Finding:
    evidence = [quoted_with_result(first), quoted_with_result(again)]
    code, params = "repeated_write.same_arguments", {"tool": again.tool, "step": first.step}
    return make_finding(state, again.step, code, "decision", evidence, **params)
