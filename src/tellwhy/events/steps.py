"""A step, its calls and their outcomes, as the fold has them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tellwhy.events.kinds import (
    UNKNOWN_TOOL,
    AnswerGiven,
    CallChecked,
    CallResult,
    CallRetried,
    CallStatus,
    CatalogueChanged,
    CauseTested,
    ContextCut,
    ContextOverflowed,
    Decision,
    MemoriesRecalled,
    MessageAdded,
    NoticeSent,
    RequestFailed,
    Vote,
)
from tellwhy.events.messages import Attachment, ToolResult, attachments
from tellwhy.text.json_text import Json, as_text, dumps
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

PLAIN_SUCCESS = {"status": "ok"}  # what a stubbed write returns
FALLBACK_MARK = "f"  # a fallback's id is that of the call it stands in for, and then this


@dataclass(slots=True)
class Call:
    """A call that the model decided on, and how far it has come.

    It may be checked more than once: when it is asked about, and again just before it runs.
    """

    step: int
    decided: Json
    imported: bool = False
    intent: CallChecked | None = None  # the latest check
    result: CallResult | None = None  # since that check
    ran: bool = False  # the tool was started, however that went
    asked: CallChecked | None = None  # the latest check that sent it to a person
    checks: tuple[CallChecked, ...] = ()
    results: tuple[CallResult, ...] = ()
    retries: tuple[CallRetried, ...] = ()
    answers: tuple[AnswerGiven, ...] = ()
    fallback: "Call | None" = None
    # A result, and the failure that it tells of. Reading one takes time.
    reading: tuple[CallResult | None, str | None] = field(default=(None, None), compare=False)
    id: str = field(init=False)
    tool: str = field(init=False)

    def __post_init__(self) -> None:
        self.id, self.tool = self.decided["id"], self.decided["tool"]

    @property
    def arguments(self) -> Json:
        """The arguments as validated, or until then as the model gave them."""
        if self.intent and self.intent.has_arguments:
            return self.intent.arguments
        return dict(self.decided.get("arguments", {}))

    @property
    def listed_tool(self) -> str:
        """Its tool's name for whoever may not see what was said: never one that was made up."""
        return (self.intent and self.intent.tool) or UNKNOWN_TOOL

    @property
    def received(self) -> Json:
        """The arguments as the function takes them: with defaults, and after validators."""
        return (self.intent.judged if self.intent else None) or self.arguments

    @property
    def status(self) -> CallStatus:
        if self.result:
            return self.result.status
        return "waiting" if self.asked and self.asked is self.intent else "running"

    @property
    def last(self) -> "Call":
        """The last call that stood in for it, or else itself."""
        return self.fallback.last if self.fallback else self

    @property
    def edited(self) -> Json | None:
        """The arguments that an approver put in place of the model's."""
        return next((one.arguments for one in reversed(self.answers) if one.arguments), None)

    @property
    def shown(self) -> ToolResult:
        """What the model is given for it: its own result, or that of a tool that stood in."""
        last = self.last
        assert last.result
        value = last.result.value
        if last is not self and last.status == "ok":
            value = {
                "note": f"{self.tool} failed, so {last.tool} stood in for it.",
                "result": value,
            }
        if self.answers and (edited := self.edited):
            note = f"An approver changed the arguments to {dumps(edited, spaced=True)}."
            value = {"note": note, "result": value}
        return ToolResult(
            self.id,
            self.tool,
            value,
            last.status != "ok",
            self.decided.get("provider_id"),
            step=self.step,
            files=attachments(last.result.files),
        )

    def idempotency_key(self, run_id: str) -> str:
        """A workflow's retry has the key of its first try."""
        return f"{run_id}-{self.decided.get('repeats', self.id)}"

    @property
    def child(self) -> str | None:
        """The run that carries it out, if its tool is an agent."""
        return self.intent.child if self.intent else None

    @property
    def branch(self) -> str | None:
        """Its name in a workflow's parallel state."""
        return self.decided.get("branch")

    @property
    def is_question(self) -> bool:
        """Whether it asks a person, whose reply is its result."""
        return self.intent is not None and self.intent.question

    @property
    def stubbed(self) -> bool:
        """Whether a fork or a scenario answered in its tool's place."""
        return self.result is not None and self.result.stubbed

    @property
    def inherited(self) -> bool:
        """Whether it was made in the run that this one was forked from."""
        return self.intent is not None and self.intent.inherited

    @property
    def in_flight(self) -> bool:
        """Whether its tool was started, and nothing has been heard of it since."""
        return self.intent is not None and self.intent.started and not self.result

    @property
    def is_writing(self) -> bool:
        """Whether it is in flight, and nobody would know its outcome if its process died."""
        is_write = self.intent is not None and self.intent.effect == "write"
        return is_write and self.in_flight and not self.child

    @property
    def settled(self) -> bool:
        """Whether it has the result that the model will be given."""
        if (result := self.result) is None:
            return False
        return result.status != "unknown" and not result.again

    @property
    def approval(self) -> AnswerGiven | None:
        """A person's answer to the latest time that one was asked."""
        seq = self.asked and self.asked.seq
        return next((answer for answer in self.answers if answer.to == seq), None)

    @property
    def question(self) -> CallChecked | CallResult | None:
        """What a person has yet to answer: a check that asks, or a result that is unknown."""
        if self.result and self.status == "unknown":
            return None if self.imported else self.result
        return self.asked if self.status == "waiting" and not self.approval else None

    def as_of(self, seq: float) -> "Call | None":
        """Return it as it stood after its run's event `seq`, if it had been checked by then."""
        if not (check := next((one for one in reversed(self.checks) if one.seq <= seq), None)):
            return None
        if check is self.checks[-1] and not (self.result and self.result.seq > seq):
            return self
        result = next((one for one in reversed(self.results) if check.seq < one.seq <= seq), None)
        return replace(self, intent=check, result=result, asked=None if check.started else check)


@dataclass(slots=True)
class Step:
    number: int
    shown: int  # how many of the run's messages the model had when it decided
    manifest: Json  # as it stood then
    window: ContextCut | None = None  # the latest cut of history then
    recalls: tuple[MemoriesRecalled, ...] = ()
    cuts: tuple[ContextCut, ...] = ()
    failures: tuple[RequestFailed, ...] = ()
    overflows: tuple[ContextOverflowed, ...] = ()
    catalogue: CatalogueChanged | None = None  # if it changed for this step
    offered: list[str] | None = None  # the tools that the model had, unless it had all
    decision: Decision | None = None
    test: CauseTested | None = None  # if the run itself tested the decision's cause
    calls: list[Call] = field(default_factory=list)
    notice: NoticeSent | None = None
    votes: tuple[Vote, ...] = ()
    heard: tuple[MessageAdded, ...] = ()  # the messages that followed it

    @property
    def settled(self) -> bool:
        # The last is the likeliest not to be.
        return not self.calls or (self.calls[-1].settled and all(c.settled for c in self.calls))

    @property
    def is_parallel(self) -> bool:
        """Whether its sub-agents run side by side: those that only read, or all of a workflow."""
        return self.decision is not None and self.decision.parallel

    @property
    def has_branches(self) -> bool:
        """Whether it is a workflow's parallel state, where even writes run side by side."""
        return self.decision is not None and self.decision.parallel and bool(self.decision.state)

    @property
    def results(self) -> list[ToolResult]:
        """Its calls' results, as the model is given them."""
        return [call.shown for call in self.calls if "instead_of" not in call.decided]


def notes_in(step: Step) -> list[str]:
    """List what people wrote when they let a call go on. A denial's result has its note."""
    return [
        f"{answer.by} wrote about the call to {call.tool}: {answer.note}"
        for call in step.calls
        for answer in call.answers
        if answer.note and answer.answer not in ("denied", "replied")
    ]


@dataclass(slots=True)
class Outcome:
    status: CallStatus
    value: Any  # what the model is shown
    traceback: str | None = None
    sure: bool = True  # false for a failure that may have had its effect all the same
    files: Sequence[Attachment] = ()
    type_error: str | None = None  # how the value breaks its tool's declared type

    @property
    def error(self) -> dict[str, Any]:
        return {} if self.status == "ok" else dict(self.value["error"])


def failure(status: CallStatus, kind: str, message: str, *, retryable: bool = False) -> Outcome:
    """Make a failed outcome. `retryable` says that the very same call could yet succeed."""
    return Outcome(status, {"error": {"kind": kind, "message": message, "retryable": retryable}})


def message_of(value: Any) -> str:
    """Return a failure's message, whether it is in our form or in a tool's own."""
    error = value.get("error") if isinstance(value, dict) else None
    if isinstance(error, dict) and isinstance(error.get("message"), str):
        return str(error["message"]) or NP_("result", "The call failed.")
    return as_text(value) or NP_("result", "The call failed.")


def stub(tool: str, arguments: Json, known: Iterable[Json]) -> Outcome:
    """Stand in for a write with how the very same call went before, or with a plain success."""
    for call in known:
        if (call["tool"], call["arguments"]) == (tool, arguments):
            return Outcome(call["status"], call["value"])
    return Outcome("ok", dict(PLAIN_SUCCESS))


def killed(tool: str) -> Outcome:
    return interrupted(tool, "write", "crash", NP_("ending", "was running when its process died"))


def interrupted(tool: str, effect: str, kind: str, what: str) -> Outcome:
    """Make the outcome of a call that began and did not finish. A write's is unknown."""
    if effect == "write":
        template = NP_("result", "{tool} {what:ending}. It may or may not have taken effect.")
        return failure("unknown", kind, english("result", template, tool=tool, what=what))
    status: CallStatus = "cancelled" if kind == "cancelled" else "error"
    message = english("result", "{tool} {what:ending}.", tool=tool, what=what)
    return replace(failure(status, kind, message, retryable=True), sure=False)
