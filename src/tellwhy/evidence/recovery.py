"""Whether a call that succeeded did what an earlier one could not."""

from tellwhy.core.jsontext import leaves
from tellwhy.core.steps import Call
from tellwhy.evidence import actions
from tellwhy.evidence.failures import failure_of
from tellwhy.evidence.identifiers import is_identifier
from tellwhy.evidence.phrases import any_of
from tellwhy.evidence.spellings import fold

_WRONG_TARGET = any_of("not found | no such | there is no | invalid | unknown | 不存在 | 无效")


def recovers(later: Call, failed: Call) -> bool:
    if later.decided.get("instead_of") == failed.tool:
        return True
    if later.step == failed.step or actions.only_reads(later) != actions.only_reads(failed):
        return False
    if actions.only_reads(failed):
        return not {*actions.words_of(later.tool)}.isdisjoint(actions.words_of(failed.tool))
    old, new = targets(failed), targets(later)
    same_target = not old or old[0] in new
    if later.tool == failed.tool:
        wrong = failed.status == "invalid" or _WRONG_TARGET.search(fold(failure_of(failed) or ""))
        return same_target or bool(wrong)
    shared = _values(failed) & _values(later)
    if actions.of_tool(later.tool) & actions.of_tool(failed.tool):
        return same_target or bool(shared - {*old})
    return same_target and len(shared) > 2  # another tool, for the very same things


def targets(call: Call) -> list[str]:
    """The identifiers among its arguments, folded. The first is mostly what it acts on."""
    values = leaves(call.arguments)
    return [fold(str(value)).lstrip("#") for path, value in values if is_identifier(path, value)]


def _values(call: Call) -> set[str]:
    return {fold(str(value)).lstrip("#") for _, value in leaves(call.arguments)}
