"""The sentence for each code of a reflection's statements. A code never changes its meaning.

An issue that is a finding has that finding's code.
"""

from typing import Any

from tellwhy.findings.sentences import WORDINGS, message_for
from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, speaking
from tellwhy.text.recorded import worded

_TEMPLATES = {
    # Evidence
    "call": NP_("reflection", "{call:evidence}"),
    "stubbed_call": NP_("reflection", "{call:evidence} (stubbed)"),
    "wasted": NP_("reflection", "{wasted:,} of {steps:count} brought nothing."),
    "answered": NP_("reflection", "It answered: {answer}"),
    "cause": NP_("reflection", "{cause:cause}"),
    "waited_for_tool": NP_(
        "reflection",
        "It took {total:duration}, and the longest wait was {took:duration} for {tool}.",
    ),
    "waited_for_model": NP_(
        "reflection",
        "It took {total:duration}, and the longest wait was {took:duration} for the model.",
    ),
    "cost": NP_("reflection", "It cost {total}, and the dearest step {dearest}."),
    "reviewer": NP_("reflection", "The reviewer takes this for the root cause: {text}"),
    # Issues
    "known_result": NP_(
        "reflection",
        "{call} took {took:duration}, {share} of the time, and told only what was already known.",
    ),
    "unused_result": NP_(
        "reflection",
        "{call} took {took:duration}, {share} of the time, and nothing of its result was used.",
    ),
    "blocked": NP_("reflection", "{tool} was blocked: {call:evidence}"),
    "denied": NP_("reflection", "{tool} was denied: {call:evidence}"),
    "made_up_for": NP_("reflection", "A later call made up for {call:evidence}"),
    "other_cause": NP_(
        "reflection", "Its stated reason is not what decided it, which was “{text}”"
    ),
    "odd_write": NP_(
        "reflection", "{made_by} of {others:count} of this task made this write: {call}"
    ),
    "odd_earlier_write": NP_(
        "reflection",
        "{made_by} of {others:count} of this task made the write in step {step} "
        "of an earlier turn, run {run}.",
    ),
    "missing_write": NP_(
        "reflection", "Of {others:count} of this task, most made a call to {tool} that it did not."
    ),
    # Root causes
    "judged_bad": NP_("reflection", "{by} found this step bad."),
    "judged_bad_with_note": NP_("reflection", "{by} found this step bad: {note}"),
    "decided_by": NP_("reflection", "“{text}” decided this step. {fault}"),
    "objection": NP_("reflection", "The user then objected: “{text}”"),
    "first_change": NP_("reflection", "Its first change: {call}"),
    "no_change": NP_("reflection", "It changed nothing, so look at its answer."),
}


def statement(key: str, code: str, /, **params: Any) -> Json:
    """Return a statement's code and parameters, with its English sentence under `key`."""
    with speaking("en"):
        return {key: sentence_for(code, params), "code": code, "params": params}


def sentence_for(code: str, params: Json) -> str:
    """Word a statement in the language that is spoken."""
    if code in WORDINGS:
        return message_for(code, params)
    if code == "decided_by":
        params = params | {"fault": sentence_for(**params["fault"])}
    return worded("reflection", _TEMPLATES[code], params)
