"""Every kind of event, with its fields.

Masking, erasing, the read-only view, recordings for tests, PostgreSQL's casts and the table in
docs/journal.md all follow from these declarations. A kind's name and keys never change.
"""

from collections.abc import Collection
from typing import Any, Literal, Self

from tellwhy.events.event import KINDS, BaseEvent, Name, content, fact
from tellwhy.text.json_text import Json

Status = Literal["queued", "running", "waiting", "done", "failed", "stopped", "cancelled"]
CallStatus = Literal[
    "ok", "error", "invalid", "blocked", "denied", "waiting", "running", "cancelled", "unknown"
]
Effect = Literal["read", "idempotent", "write"]
Verdict = Literal["allow", "confirm", "ask", "block"]
Answer = Literal["approved", "denied", "replied", "happened", "not_happened"]
KnownBy = Literal["token", "proxy", "shared_token", "typed", "client", "simulated"]
Objection = Literal["unverified", "not_listed", "requester", "no_requester"]

OPEN = ("queued", "running", "waiting")
UNKNOWN_TOOL = "(unknown)"  # stands in the facts for a name that a model made up

# The keys of an explanation, a call or a message under which something said may stand.
_REASONS = ("reason", "reason_parts", "understanding", "plan")
_IN_CALLS = ("arguments", "why", "problem", "repairs", *_REASONS)
_IN_MESSAGES = ("text", "value", "summary", *_IN_CALLS)
_IN_MATCHES = ("value", "error")
_IN_ANSWERS = ("arguments", *_IN_MATCHES)


# What several kinds share


class Timed(BaseEvent):
    untimed: bool = fact("it holds the time of its import", default=False)


class Annotation(BaseEvent):
    is_replayed = False

    @property
    def is_annotation(self) -> bool:
        return True


class Signed(BaseEvent):
    by: str | None = content(default=None, masked=False, erased="somebody")
    note: str | None = content(default=None)


class Spending(BaseEvent):
    model: Name | None = fact(default=None)
    duration_ms: float | None = fact(default=None, sql="numeric", replayed=False)
    input_tokens: int | None = fact(default=None, sql="numeric")
    output_tokens: int | None = fact(default=None, sql="numeric")
    cost: float | None = fact(default=None, sql="numeric")
    cached_tokens: int | None = fact(default=None, sql="numeric")
    cache_saving: float | None = fact(default=None, sql="numeric")


class NamesTool(BaseEvent):
    tool: Name | None = fact(default=None)
    made_up_tool: str | None = content("if made up", default=None, key="tool", masked=False)

    @property
    def tool_as_said(self) -> str | None:
        return self.made_up_tool or self.tool

    def among(self, tools: Collection[str]) -> Self:
        """Move its tool's name to the body unless it is one of these."""
        if self.tool is None or self.tool in tools:
            return self
        body = self.body | {"tool": self.tool_as_said}
        return self.replace(self.facts | {"tool": UNKNOWN_TOOL}, body)


# A run's course


class StatusChange(Timed):
    status: Status = fact(default="running")


class Launch(StatusChange):
    instructions_version: Name | None = fact("a version", default=None, key="instructions")
    instructions_vary: bool = fact("a function writes them for each run", default=False)
    policy_version: Name | None = fact("a version", default=None, key="policy")
    process: Name | None = fact(default=None, replayed=False)
    follows: Name | None = fact(
        "the start or resumption just before it in its conversation", default=None
    )
    after: dict[Name, int] = fact("the runs that it goes on from, each up to a seq", default={})
    launch: Json = content("how to load its agent", default={}, masked=False, replayed=False)


class RunStarted(Launch, kind="run_started"):
    """A run began, or was queued."""

    agent: Name = fact()
    parent_id: Name | None = fact(default=None)
    parent_step: int | None = fact(default=None, sql="numeric")
    is_prompt: bool = fact("it is a workflow's prompt", default=False, key="prompt")
    conversation_key: Name | None = fact("a random key", default=None, key="conversation")
    turn: int | None = fact(default=None, sql="numeric")
    earlier_messages: int = fact("how many the turns before it have", default=0)
    framework: Name | None = fact("whose loop it is, if not ours", default=None)
    sees_no_user: bool = fact("as a gateway does not", default=False)
    own_deps: bool = fact("its caller gave it deps", default=False)
    imported: Name | None = fact("its format", default=None)
    imported_at: Name | None = fact(default=None)
    prompt: str = content(erased="")
    manifest: Json = content(masked=("instructions",), erased={})
    input: Any = content(default=None, keep_empty=True)
    files: list[Json] = content("images and PDFs, by digest", default=[], masked=("name",))
    user: Json = content(default={})
    user_key: str | None = content("to find it by", default=None, masked=False, replayed=False)
    scope: str | None = content(default=None)
    conversation: str | None = content(default=None)
    history: Json = content("messages that no earlier turn holds", default={}, masked=_IN_MESSAGES)
    earlier_calls: list[str] = content(default=[], masked=False)
    fork: Json = content(default={}, masked=("instructions", "arguments", "value"))
    origin: str | None = content("if imported", default=None)
    external_id: str | None = content("if imported", default=None)
    earlier: list[Json] = content("imported messages before it", default=[])
    prompt_comes_later: bool = content("if imported", default=False)
    unread: list[str] = content("what its import did not understand", default=[])

    @property
    def has_input(self) -> bool:
        """Whether it was given data, which may be null, and not only a prompt."""
        return "input" in self.body


class RunResumed(Launch, kind="resumed"):
    """A process took the run up again."""

    crashes: int = fact("of its workers in a row", default=0)
    manifest: Json | None = content("if changed", default=None, masked=("instructions",))
    accepted_changes: list[str] = content(default=[], masked=False)


class RunQueued(StatusChange, kind="queued"):
    """Its worker handed the run over."""


class Halt(StatusChange):
    cause_code: Name | None = fact(default=None)
    finding_kinds: list[Name] = fact(default=[], key="findings", replayed=False)
    cause: str | None = content(default=None)
    cause_params: Json = content(default={})
    findings: list[Json] = content(default=[], numbers=("step",), replayed=False)


class RunWaiting(Halt, kind="waiting"):
    """The run waits for a person."""

    call: Name = fact()


class RunEnded(Halt, Signed, kind="run_ended"):
    """The run ended, with an answer or a cause."""

    used: list[Name] = fact("the children whose output it used", default=[])
    by: str | None = content(default=None, masked=False)
    answer: Any = content(default=None, keep_empty=True)
    sources: Json = content(default={}, masked=False, replayed=False)


class WebhookSent(BaseEvent, kind="announced"):
    """A webhook was told of a wait."""

    is_replayed = False
    host: Name = fact()
    delivered: bool = fact()
    approvals: list[Name] = fact("those delivered, of a wait for several", default=[])
    error: str | None = content(default=None)


# Asking a model


class Attempt(Timed):
    purpose: Literal["summary", "cause", "reflection", "review", "extraction"] | None = fact(
        "such as `summary` or `cause`, if it decides no step", default=None
    )

    @property
    def is_annotation(self) -> bool:
        return self.purpose in ("cause", "reflection", "review", "extraction")


class RequestSent(Attempt, kind="request"):
    """A request, as its difference from `base` or else from that model's last."""

    is_replayed, quotes_context, needs_body = False, True, True
    model: Name = fact()
    base: int | None = fact("an earlier request's seq", default=None)
    base_run: Name | None = fact("that one's run, if it is an earlier turn", default=None)
    # A request is made of earlier events, which are masked already.
    set: Json = content(default={}, masked=False)
    extend: Json = content(default={}, masked=False)
    splice: list[Any] = content("each `[path, start, end, new]`", default=[], masked=False)
    drop: list[str] = content(default=[], masked=False)


class RequestFailed(Attempt, Spending, kind="request_failed"):
    """A request got no reply."""

    retry_in: float | None = fact(default=None)
    error: str = content(erased="")


class ModelReply(Timed, Spending):
    action: Name = fact()
    finish: Literal["stop", "length", "paused", "refused"] | None = fact(default=None)
    confidence: float | None = fact(default=None, sql="numeric")
    confidence_method: Name | None = fact(default=None)
    other_confidence: dict[Name, float] = fact("by method", default={})
    explain_tokens: int | None = fact(default=None, sql="numeric")
    context_window: int | None = fact(default=None)
    uncounted_tokens: int | None = fact("which its server seems to have dropped", default=None)
    made_up_action: str | None = content("if made up", default=None, key="action", masked=False)
    text: str = content(default="")
    calls: list[Json] = content(default=[], masked=_IN_CALLS)
    explanation: Json = content(default={}, masked=(*_REASONS, "action"))
    why: Json | None = content("an answer's explanation, as it was written", default=None)
    repairs: list[str] = content(default=[])
    opaque: Json | None = content(default=None, masked=False, replayed=False)
    raw: Any = content(default=None, replayed=False)

    @property
    def action_as_said(self) -> str:
        return self.made_up_action or self.action

    def among(self, tools: Collection[str]) -> Self:
        """Move its action to the body unless it calls only these tools."""
        called = [call["tool"] for call in self.calls]
        if all(name in tools for name in called):
            return self
        listed = ", ".join(name if name in tools else UNKNOWN_TOOL for name in called)
        return self.replace(
            self.facts | {"action": listed}, self.body | {"action": ", ".join(called)}
        )


class Decision(ModelReply, kind="decision"):
    """A model or a workflow decided a step."""

    voters: int | None = fact(default=None)
    withheld: bool = fact("its import lacks content", default=False)
    inherited: bool = fact("by a fork", default=False)
    parallel: bool = fact("its branches or sub-agents run side by side", default=False)
    state: Name | None = fact("of a workflow, as are those that follow", default=None)
    via: Name | None = fact(default=None)
    chose: Name | None = fact(default=None)
    cached_from: Name | None = fact(default=None)
    error_kind: Name | None = fact(default=None, key="error")
    waited: float | None = fact(default=None)
    guard: Name | None = fact(default=None)
    answer: Any = content("of a workflow", default=None, keep_empty=True)
    reasoning: str = content("if imported; else it is in `raw`", default="", replayed=False)
    situation: str | None = content("a digest for its cache", default=None, masked=False)

    @property
    def has_answer(self) -> bool:
        return "answer" in self.body

    def among(self, tools: Collection[str]) -> Self:
        return self if self.state else super().among(tools)  # a workflow's file names its tools


class Vote(ModelReply, kind="vote"):
    """A reply that was not taken as the decision."""

    is_replayed = False
    agrees: bool | None = fact("if that can be told", default=None)


class NoticeSent(BaseEvent, kind="notice"):
    """The runtime told the model to correct itself."""

    about: Literal["answer", "claim", "loop"] = fact()
    text: str = content("as the model was told", erased="")


class MessageAdded(Timed, kind="message"):
    """A later message of an imported conversation, or an approver's note that a fork inherited."""

    role: Name = fact()
    text: str = content(erased="")


class MemoriesRecalled(NamesTool, kind="recall"):
    """Long-term memory was searched."""

    occasion: Literal["step", "search"] | None = fact("unless a request or a failure", default=None)
    hits: int = fact(default=0)
    duration_ms: float | None = fact(default=None, sql="numeric", replayed=False)
    inherited: bool = fact(default=False)
    query: str = content(erased="")
    memories: list[Json] = content(masked=("text", "why"), erased=[], numbers=("score",))


class ContextCut(Spending, kind="cut"):
    """A long result was clipped, or the history was compacted."""

    quotes_context, needs_body = True, True
    call: Name | None = fact("whose result it is", default=None)
    result: Name | None = fact(default=None)
    kept: int = fact("characters", default=0)
    length: int = fact(default=0, key="of")
    kept_from: int = fact("a message of the history", default=0)
    left_out: int = fact(default=0)
    tokens: int = fact(default=0)
    budget: int = fact(default=0)
    inherited: bool = fact(default=False)
    text: str = content("as the model was told", default="")
    summary: str | None = content(default=None)
    lost_constraints: list[str] = content(default=[])
    error: str | None = content(default=None)


class ContextOverflowed(BaseEvent, kind="overflow"):
    """A request was too long for its model, so less of the history is sent from now on."""

    budget: int = fact("tokens of messages")


class CatalogueChanged(BaseEvent, kind="catalogue"):
    """The model is offered other tools from this step on."""

    offered: list[str] | None = content("if not all", default=None, masked=False, keep_empty=True)
    served: list[Json] | None = content(
        "all of MCP servers, if they changed", default=None, masked=False, keep_empty=True
    )


# Calling a tool


class CallChecked(Timed, NamesTool, kind="call"):
    """A call was judged, and starts if it may. All but its first check have `recheck`."""

    call: Name = fact()
    effect: Effect | None = fact(default=None)
    declared_write: bool = fact("and not one by default", default=False, replayed=False)
    verdict: Verdict | None = fact(default=None)
    rule: Name | None = fact(default=None)
    undecided: bool = fact(default=False)
    recheck: bool = fact(default=False)
    started: bool = fact(default=False, sql="boolean")
    stubbed: bool = fact(default=False, sql="boolean")
    inherited: bool = fact(default=False)
    child: Name | None = fact("its sub-agent's run", default=None)
    question: bool = fact("it asks a person", default=False)
    expires_in: float | None = fact(default=None)
    would_be: Verdict | None = fact(default=None)
    would_rule: Name | None = fact(default=None)
    charged: bool = fact("it counts towards a limit", default=False)
    seen: dict[Name, int] = fact("in a parallel step, the seq of each run at work", default={})
    objection: Objection | None = fact("why its approval did not count", default=None)
    arguments: Json = content(default={}, keep_empty=True)
    judged: Json | None = content("as the function takes them, if that differs", default=None)
    sources: Json = content(default={}, masked=False, replayed=False)
    repairs: list[str] = content(default=[])
    reason: str | None = content(default=None, erased="")
    would_reason: str | None = content(default=None)
    matched: list[Json] = content("each rule, with its values", default=[], masked=_IN_MATCHES)
    limits: list[Json] = content("the sums that were read", default=[], masked=False)
    functions: list[Json] = content("the application's answers", default=[], masked=_IN_ANSWERS)

    @property
    def has_arguments(self) -> bool:
        """Whether they are on record: an import may lack them."""
        return "arguments" in self.body


class CallRetried(BaseEvent, kind="retry"):
    """A tool failed, and is tried again."""

    is_replayed = False
    call: Name = fact()
    retry_in: float = fact()
    error: str = content(erased="")


class CallResult(Timed, kind="result"):
    """What came of a call."""

    call: Name = fact()
    status: CallStatus = fact()
    duration_ms: float | None = fact(default=None, sql="numeric", replayed=False)
    fallback: Name | None = fact("the tool that stands in", default=None)
    again: bool = fact("it is to be made again", default=False)
    unsure: bool = fact("it may have had its effect", default=False)
    inferred: bool = fact(default=False)
    stated: bool = fact("its import says how it went, whatever its value reads as", default=False)
    stubbed: bool = fact(default=False, sql="boolean")
    replaced: bool = fact(default=False)
    value: Any = content(default=None, keep_empty=True)
    files: list[Json] = content("images and PDFs, by digest", default=[], masked=("name",))
    traceback: str | None = content(default=None, replayed=False)
    type_error: str | None = content("how it breaks its tool's type", default=None, replayed=False)

    @property
    def has_value(self) -> bool:
        """Whether it is on record: an import may lack it."""
        return "value" in self.body


class AnswerGiven(Signed, kind="answer"):
    """A person approved, denied, resolved or replied to a call."""

    call: Name = fact()
    tool: Name = fact()
    to: int = fact("the seq of the question", sql="bigint")
    answer: Answer = fact()
    known_by: KnownBy | None = fact("how `by` is known", default=None)
    private_note: str | None = content("no model is sent it", default=None, replayed=False)
    arguments: Json | None = content("if the approver changed them", default=None)


# About a run, afterwards


class Feedback(Annotation, Signed, kind="feedback"):
    """A person judged the run or a step."""

    good: bool = fact(sql="boolean")


class CauseTested(Annotation, Spending, kind="cause"):
    """A step's context was tested for what decided it."""

    quotes_context = True
    method: Name = fact()
    parts: int = fact()
    requests: int = fact(sql="bigint")
    control: float | None = fact(default=None)
    outcome: Literal["complete", "out_of_budget", "unrepeated", "failed"] = fact()
    agrees: bool | None = fact(default=None)
    in_run: bool = fact("the run made the test, which counts in its totals", default=False)
    causes: list[Json] | None = content(default=None, keep_empty=True, replayed=False)
    error: str | None = content(default=None, replayed=False)

    @property
    def report(self) -> Json:
        known = self.facts | self.body
        return dict.fromkeys(("control", "agrees", "cost", "error")) | {"in_run": False} | known


class Reflection(Annotation, Spending, kind="reflection"):
    """A report on the run. The body is the whole report."""

    quotes_context, needs_body = True, True
    outcome: Name | None = fact(default=None)
    goal_score: float | None = fact(default=None, sql="numeric")
    efficiency_score: float | None = fact(default=None, sql="numeric")
    root_step: int | None = fact(default=None, sql="numeric")
    component: Name | None = fact(default=None)
    issues: list[Json] = content()
    root_cause: Json | None = content()

    @property
    def report(self) -> Json:
        return self.body


class InstructionsReviewed(Annotation, Spending, kind="review"):
    """A model checked the run against its instructions."""

    quotes_context, needs_body = True, True
    dropped: int = fact("claims that cited no step or instruction", default=0)
    broken: list[Json] = content(masked=("instruction", "description"))


class Correction(Annotation, Signed, kind="correction"):
    """A person named the run's true root cause."""

    needs_body = True
    component: Name = fact()
    outcome: Name | None = fact(default=None)


class TrialJudged(Annotation, kind="trial"):
    """The run was the last turn of a scenario's trial."""

    evaluation: Name = fact("when its `eval` began")
    scenario: int = fact("its place in that")
    passed: bool = fact(sql="boolean")
    cost: float | None = fact("of all its turns", default=None, sql="numeric")
    outlier_score: float = fact(default=0)
    last_time: Name | None = fact("when the scenario was tried before", default=None)
    last: dict[Name, float | None] = fact("the `trials`, `passed` and `cost` then", default={})
    changed: list[Name] = fact("since then", default=[])
    name: str = content("the scenario's", default="")
    file: str = content(default="")
    problems: list[str] = content(default=[])


class MemoriesSaved(Annotation, Spending, kind="remembered"):
    """The run wrote or forgot long-term memories. With a `model`, that one found the facts."""

    memories: list[dict[Name, Name]] = fact("ids and kinds")
    forgotten: list[Name] = fact(default=[])
    dropped: int = fact("changes that quoted nothing", default=0)
    error: str | None = content("why the rules stood in for the model", default=None)


class TurnsKept(Annotation, kind="turns_kept"):
    """Earlier turns were pruned, and this one took over what their conversation needs of them."""

    needs_body = True
    events: list[Json] = content(masked=False)


class RequestKept(Annotation, kind="request_kept"):
    """A request, whole, since the one that it differed from was pruned."""

    quotes_context, needs_body = True, True
    request_seq: int = fact()
    request: Json = content(masked=False)


class Tombstone(Annotation, Signed):
    through: int | None = fact("the seq up to which bodies are gone", default=None)
    events: list[int] = fact("or these", default=[])
    replaces: list[int] = fact("earlier tombstones", default=[])


class Erased(Tombstone, kind="erased"):
    """Content was erased."""


class Pruned(Tombstone, kind="pruned"):
    """Content was dropped for its age."""


class TextPiece(BaseEvent):
    """A piece of a reply as it is written. It is only streamed: the decision keeps the whole."""

    kind = "text"
    text: str = content()


TOMBSTONES = tuple(name for name, kind in KINDS.items() if issubclass(kind, Tombstone))
SQL_TYPES = {  # of the keys that SQL compares as something other than text
    key: type
    for kind in KINDS.values()
    for field in kind.fields.values()
    for key, type in field.sql.items()
}


def decode(kind: str, facts: Json, body: Json) -> BaseEvent:
    """Make an event from its stored form. A later release's kind has no fields here."""
    event = KINDS.get(kind, BaseEvent).of(facts, body)
    event.kind = kind
    return event
