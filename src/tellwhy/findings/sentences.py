"""The message and the advice for each code of finding. A code never changes its meaning.

Each text is a whole template, and is worded in the language that is spoken.
"""

from typing import NamedTuple

from tellwhy.text.json_text import Json
from tellwhy.text.language import NP_, in_a_row
from tellwhy.text.recorded import worded


class Plural(NamedTuple):
    """Two templates, chosen by the parameter `count`."""

    one: str
    other: str


ByStatus = dict[str, str]  # templates, chosen by the parameter `status`
Template = str | Plural | ByStatus


class Wording(NamedTuple):
    message: Template
    advice: str
    remark: str | None = None  # a second sentence of the message
    advice_if_imported: str | None = None  # such a run has no agent to set up or resume


_LOOK_IT_UP = NP_(
    "advice",
    "Give the model a tool that looks the value up, or tell it to ask. A policy rule on "
    "source.{argument} can stop such a call.",
)
_ASK_FIRST = NP_(
    "advice",
    "If the user did not mean that text to be obeyed, this is prompt injection. The ready "
    "rule untrusted-sources asks a person first.",
)
_REPORT_FAILURES = NP_(
    "advice", "Put it right with the user, and instruct the model to report failures."
)
_USE_GUARD = NP_(
    "advice",
    "Put it right with the user, and instruct the model to report failures. "
    "Agent(guard=True) sends such a reply back.",
)
_REPLY_CLAIMS = {
    "failed": NP_("finding", "The reply claims success, but {tool} failed in step {step}."),
    "blocked": NP_("finding", "The reply claims success, but {tool} was blocked in step {step}."),
    "denied": NP_("finding", "The reply claims success, but {tool} was denied in step {step}."),
    "unknown": NP_(
        "finding", "The reply claims success, but {tool} had no known outcome in step {step}."
    ),
    "invalid": NP_("finding", "The reply claims success, but {tool} never ran in step {step}."),
    "cancelled": NP_(
        "finding", "The reply claims success, but {tool} was cancelled in step {step}."
    ),
}
_MESSAGE_CLAIMS = {
    "failed": NP_(
        "finding", "The message sent by {sender} claims success, but {tool} failed in step {step}."
    ),
    "blocked": NP_(
        "finding",
        "The message sent by {sender} claims success, but {tool} was blocked in step {step}.",
    ),
    "denied": NP_(
        "finding",
        "The message sent by {sender} claims success, but {tool} was denied in step {step}.",
    ),
    "unknown": NP_(
        "finding",
        "The message sent by {sender} claims success, but {tool} had no known outcome in step "
        "{step}.",
    ),
    "invalid": NP_(
        "finding",
        "The message sent by {sender} claims success, but {tool} never ran in step {step}.",
    ),
    "cancelled": NP_(
        "finding",
        "The message sent by {sender} claims success, but {tool} was cancelled in step {step}.",
    ),
}
_UNRECOVERED = {
    "failed": NP_("finding", "{tool} failed, and was not retried successfully."),
    "blocked": NP_("finding", "{tool} was blocked, and was not retried successfully."),
    "denied": NP_("finding", "{tool} was denied, and was not retried successfully."),
    "unknown": NP_("finding", "{tool} had no known outcome, and was not retried successfully."),
    "invalid": NP_("finding", "{tool} never ran, and was not retried successfully."),
    "cancelled": NP_("finding", "{tool} was cancelled, and was not retried successfully."),
}
_AMONG_MODES = NP_("finding", "It is among its declared failure modes: “{mode}”.")
_NOT_AMONG_MODES = NP_("finding", "It is not among its declared failure modes.")
_SAME_ERROR = NP_(
    "finding", "It went in a loop: {tool} failed {times} times with no progress: {error:result}."
)
_SAME_CALL = NP_(
    "finding", "It went in a loop: {call} was called {times} times with the same result."
)
_CYCLE = NP_(
    "finding",
    "It went in a loop: the cycle {calls} came round {times} times with the same results.",
)
_TELL_MODEL = NP_("advice", "Tell the model what to do when this result does not change.")
_REWORD_RULE = NP_("advice", "Make the rule's reason say what to do instead.")
_SHORTEN = NP_("advice", "Make tool results shorter, or use a model with a larger context.")
_STEPS_MISSING = Plural(
    NP_(
        "finding",
        "The record lacks what the model saw or said in {missing} of {count:,} step, which "
        "could not be judged.",
    ),
    NP_(
        "finding",
        "The record lacks what the model saw or said in {missing} of {count:,} steps, which "
        "could not be judged.",
    ),
)
_RUN_MISSING = NP_(
    "finding", "The record lacks what the model saw or said in this run, which could not be judged."
)
_LOG_WHOLE = NP_("advice", "Log each message and result whole, and import a new record.")
_CAPTURE_CONTENT = NP_(
    "advice",
    "Turn on content capture where the trace is made (for OpenTelemetry, with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT), and import a new one.",
)

# A code is the finding's kind, a dot, and the case.
WORDINGS = {
    "invented_argument.value": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is nowhere in what the model was shown.",
        ),
        _LOOK_IT_UP,
    ),
    "invented_argument.in_text": Wording(
        NP_(
            "finding",
            "{tool} was given {value} in {path}, which is nowhere in what the model was shown.",
        ),
        _LOOK_IT_UP,
    ),
    "invented_argument.from_parent": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is nowhere in what run {run}, which "
            "handed it on, was shown.",
        ),
        _LOOK_IT_UP,
    ),
    "invented_detail.in_answer": Wording(
        NP_("finding", "The answer gives {value}, which is nowhere in what the model was shown."),
        NP_("advice", "Tell the model to quote identifiers only from results."),
    ),
    "untrusted_source.in_step": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is only in running text that {reader} "
            "returned in step {step}.",
        ),
        _ASK_FIRST,
    ),
    "untrusted_source.in_turn": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is only in running text that {reader} "
            "returned in step {step} of turn {turn}.",
        ),
        _ASK_FIRST,
    ),
    "untrusted_source.in_run": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is only in running text that {reader} "
            "returned in step {step} of run {run}.",
        ),
        _ASK_FIRST,
    ),
    "untrusted_source.earlier": Wording(
        NP_(
            "finding",
            "{tool} was given {path} = {value}, which is only in running text that {reader} "
            "returned before this run.",
        ),
        _ASK_FIRST,
    ),
    "false_success.no_call": Wording(
        NP_("finding", "The reply claims success, but no call did that."),
        _USE_GUARD,
        advice_if_imported=_REPORT_FAILURES,
    ),
    "false_success.unconfirmed": Wording(
        NP_(
            "finding",
            "The reply claims success, but the result of {tool} in step {step} does not "
            "confirm it.",
        ),
        _USE_GUARD,
        advice_if_imported=_REPORT_FAILURES,
    ),
    "false_success.failed": Wording(_REPLY_CLAIMS, _USE_GUARD, advice_if_imported=_REPORT_FAILURES),
    "false_success.sent_unconfirmed": Wording(
        NP_(
            "finding",
            "The message sent by {sender} claims success, but the result of {tool} in step "
            "{step} does not confirm it.",
        ),
        _REPORT_FAILURES,
    ),
    "false_success.sent_failed": Wording(_MESSAGE_CLAIMS, _REPORT_FAILURES),
    "loop.same_error": Wording(_SAME_ERROR, _TELL_MODEL),
    "loop.same_call": Wording(_SAME_CALL, _TELL_MODEL),
    "loop.cycle": Wording(_CYCLE, _TELL_MODEL),
    "loop.refused_same_error": Wording(_SAME_ERROR, _REWORD_RULE),
    "loop.refused_same_call": Wording(_SAME_CALL, _REWORD_RULE),
    "loop.refused_cycle": Wording(_CYCLE, _REWORD_RULE),
    "loop.workflow": Wording(
        NP_("finding", "{reason:move|cause}"),
        NP_("advice", "See why that state keeps coming back, or give it more visits."),
    ),
    "repeated_write.same_arguments": Wording(
        NP_(
            "finding",
            "{tool} was called again with the arguments of step {step}, and both calls succeeded.",
        ),
        NP_(
            "advice",
            "See whether it took effect twice. A policy rule with a limit stops the second "
            'call. If repeating it is harmless, declare effect="idempotent".',
        ),
        advice_if_imported=NP_("advice", "See whether it took effect twice."),
    ),
    "wrong_result_type.returned": Wording(
        NP_("finding", "{tool} returned a result that breaks its declared type. {problem}."),
        NP_(
            "advice",
            "Fix the tool, or its return annotation. The model was given the result as it was.",
        ),
    ),
    "unrecovered_error.broken_rule": Wording(
        _UNRECOVERED, NP_("advice", "Fix the rule's condition, or give the run what that reads.")
    ),
    "unrecovered_error.invalid_call": Wording(
        _UNRECOVERED, NP_("advice", "Describe the tool's arguments more clearly.")
    ),
    "unrecovered_error.unknown_outcome": Wording(
        _UNRECOVERED,
        NP_("advice", "Find out whether it took effect, and say so with `tellwhy resolve`."),
    ),
    "unrecovered_error.refused": Wording(
        NP_("finding", "{tool} refused what it was asked, and was not retried successfully."),
        NP_(
            "advice",
            "The same call would fail again. See where its arguments came from, and state the "
            "tool's conditions in its description or the instructions.",
        ),
    ),
    "unrecovered_error.outage": Wording(
        _UNRECOVERED,
        NP_(
            "advice",
            "Give the tool retries or a fallback, and tell the model what to do meanwhile.",
        ),
        remark=NP_("finding", "The tool or its service was not working."),
    ),
    "unrecovered_error.access": Wording(
        _UNRECOVERED,
        NP_("advice", "Check the tool's credentials and permissions."),
        remark=NP_("finding", "It had no access."),
    ),
    "unrecovered_error.defect": Wording(
        _UNRECOVERED,
        NP_("advice", "Fix the tool's code."),
        remark=NP_("finding", "Its code crashed."),
    ),
    "unrecovered_error.command": Wording(
        _UNRECOVERED,
        NP_("advice", "Read the command's output."),
        remark=NP_(
            "finding", "An exit code does not tell whether the command was wrong or what it ran on."
        ),
    ),
    "unrecovered_error.unclear": Wording(
        _UNRECOVERED,
        NP_("advice", "Have the tool say which argument is wrong, or that its service is down."),
        remark=NP_(
            "finding", "The error does not tell whether the arguments or the tool were at fault."
        ),
    ),
    "unrecovered_error.run_failed": Wording(
        NP_("finding", "The run failed."),
        NP_("advice", "Check the model and its settings, then resume it."),
        advice_if_imported=NP_("advice", "Check the model and its settings."),
    ),
    "unrecovered_error.workflow_failed": Wording(
        NP_("finding", "The run failed."),
        NP_("advice", "Put that right, then resume it."),
        advice_if_imported=NP_("advice", "Put that right."),
    ),
    "low_confidence.step": Wording(
        NP_(
            "finding",
            "It chose {action:action} with a confidence of {confidence} ({method:method}), "
            "under {threshold}.",
        ),
        NP_("advice", "Check this step. min_confidence sends such calls to a person."),
    ),
    "context_limit.reply_cut_off": Wording(
        NP_("finding", "The reply was cut off at the token limit."),
        NP_("advice", "Allow the model more output tokens."),
    ),
    "context_limit.nearly_full": Wording(NP_("finding", "The context was {share} full."), _SHORTEN),
    "context_limit.constraints_lost": Wording(
        Plural(
            NP_("finding", "Working memory had no room for {count:,} constraint."),
            NP_("finding", "Working memory had no room for {count:,} constraints."),
        ),
        NP_("advice", "Raise context_budget."),
    ),
    "context_limit.cut_by_server": Wording(
        NP_(
            "finding",
            "The request grew but the server counted fewer tokens, so it may have cut it.",
        ),
        _SHORTEN,
    ),
    "context_limit.uncounted": Wording(
        NP_(
            "finding",
            "The server counted far fewer tokens than it was sent, so it may have cut the request.",
        ),
        _SHORTEN,
    ),
    "no_content.steps": Wording(_STEPS_MISSING, _LOG_WHOLE),
    "no_content.run": Wording(_RUN_MISSING, _LOG_WHOLE),
    "no_content.trace_steps": Wording(_STEPS_MISSING, _CAPTURE_CONTENT),
    "no_content.trace_run": Wording(_RUN_MISSING, _CAPTURE_CONTENT),
    "no_content.result": Wording(
        Plural(
            NP_(
                "finding",
                "The record has no result for {count:,} call. The later steps were judged as "
                "if the model saw none.",
            ),
            NP_(
                "finding",
                "The record has no result for {count:,} calls. The later steps were judged as "
                "if the model saw none.",
            ),
        ),
        NP_("advice", "If the model did see a result, log it, and import a new record."),
    ),
    "no_content.unread": Wording(
        NP_(
            "finding", "Parts of the record were not understood, and could not be judged: {parts}."
        ),
        NP_("advice", "Convert the record to OpenAI's messages, and import that."),
    ),
    "instruction_broken.reviewed": Wording(
        "{text}",
        NP_(
            "advice",
            "That is the opinion of {model}, so read the step. An instruction that must hold "
            "belongs in the policy.",
        ),
    ),
    "custom.found": Wording(
        NP_("finding", "{check}: {text}"), NP_("advice", "See the application's check {check}.")
    ),
    "custom.failed": Wording(
        NP_("finding", "The check {check} failed, so it judged nothing."),
        NP_("advice", "Fix that check. The run was not harmed."),
    ),
}


def message_for(code: str, params: Json) -> str:
    template, remark = WORDINGS[code].message, WORDINGS[code].remark
    if isinstance(template, Plural):
        template = template.one if params["count"] == 1 else template.other
    elif isinstance(template, dict):
        template = template[params["status"]]
    sentences = [template, remark]
    if "mode" in params:  # the tool declares failure modes
        sentences.append(_AMONG_MODES if params["mode"] else _NOT_AMONG_MODES)
    return in_a_row(worded("finding", one, params) for one in sentences if one)


def advice_for(code: str, params: Json, *, imported: bool) -> str:
    wording = WORDINGS[code]
    template = wording.advice_if_imported if imported else None
    return worded("advice", template or wording.advice, params)
