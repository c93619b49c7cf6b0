"""Find false claims of success: what an agent says it has done, against what its calls did."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tellwhy.events.explanation import Finding
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.findings import claims, tool_verbs
from tellwhy.findings.claims import Claim, Statement, unconfirmed
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.quote import how_it_went, quoted
from tellwhy.findings.unrecovered_error import recovers, targets
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.json_text import flatten
from tellwhy.text.tokenize import any_of

_REMEMBERED = 50  # calls of each kind, so that a step's work does not grow with the run
_EVERYTHING = any_of("both | all | everything | each | every | 都 | 均 | 全部 | 所有")
_FOUND = any_of("found | located | retrieved | verified | fetched | 查到 | 找到")
_ALREADY = any_of("already | 已")
_ITS_OWN_DOING = any_of("(?:i|we)(?! see| can| found) | [为帮给][您你]")
_BY_OTHERS = any_of("by (?:the|an?|your|their) | 被")
_ASKS_FOR_WORDS = any_of("""write | draft | compose | translate | rewrite | rephrase | template
    example | sample | story | poem | summari[sz]e | proofread | wording | role-?play | copy for
    写 | 翻译 | 润色 | 模板 | 文案 | 举例 | 总结""")
# "I've added a comment" may be about the reply itself. With one of these it is about the world.
_OF_THE_WORLD = any_of(r"""(?:order|account|booking|reservation|ticket|calendar|meeting|event)s?
    (?:appointment|invoice|subscription|password|card|payment|profile|record|database|file)s?
    (?:folder|server|service|reminder|alarm|flight|contact|door|light|branch|bucket)s? | address
    production | cancel\w+ | refund\w* | booked | paid | sent | e-?mailed | transferred
    escalated | scheduled | submitted | notified
    订单 | 账[户号] | 地址 | 工单 | 日[程历] | 会议 | 发票 | 密码 | 文件 | 服务 | 提醒 | 闹钟 | 航班
    客户 | 空调 | 灯 | 门 | 数据库 | 取消 | 退款 | 预[订约] | 支付 | 转账 | 发[送给]""")
_ADDRESSED = any_of("i | we | your? | successfully | now | [您你我] | 成功 | 已经 | ^已")


@dataclass(frozen=True, slots=True)
class FalseClaim:
    step: int
    quote: str
    call: Call | None = None  # that did not succeed; None if nothing was even tried
    failure: str | None = None
    told_by: Call | None = None  # the call that carried the claim, such as a mail


class FalseSuccessCheck:
    """Give it a run's steps in turn: each to `judge`, and then to `take_in`."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._request = state.start.body["prompt"]
        self._setbacks: list[tuple[Call, str]] = []  # that nothing has made good
        self._deeds: deque[Call] = deque(maxlen=_REMEMBERED)  # the writes that succeeded
        self._lookups: deque[Call] = deque(maxlen=_REMEMBERED)
        self._writers: set[str] = set(state.start.body.get("earlier_calls", ()))  # tried, at least
        self._answered = 0  # the step in which the user was last told something

    def judge(self, step: Step) -> Iterator[FalseClaim]:
        """What a step says, against the calls before it."""
        if text := step.decision and step.decision.body.get("text"):
            statement = claims.read(text, deeds_only=not self._setbacks)
            if found := self._despite_a_setback(statement, step) or self._unfounded(
                statement, step
            ):
                yield found
        for call in step.calls if self._setbacks else ():
            if "send" in tool_verbs.of_tool(call.tool) and call.status == "ok":
                message = "\n".join(v for _, v in flatten(call.arguments) if isinstance(v, str))
                if found := self._despite_a_setback(claims.read(message), step, call):
                    yield found

    def add_step(self, step: Step) -> None:
        if not step.calls and not step.notice:
            self._answered = step.number
        for call in step.calls:
            reads = tool_verbs.only_reads(call)
            self._writers.update(() if reads else [call.tool])
            if failure := failure_of(call) or unconfirmed(call):
                self._setbacks = [*self._setbacks[-_REMEMBERED:], (call, failure)]
            elif call.result:
                if self._setbacks:
                    self._setbacks = [one for one in self._setbacks if not recovers(call, one[0])]
                (self._lookups if reads else self._deeds).append(call)
        if step.heard:
            self._request = step.heard[-1].body["text"]

    def _despite_a_setback(
        self, statement: Statement, step: Step, told_by: Call | None = None
    ) -> FalseClaim | None:
        for call, failure in reversed(self._setbacks):
            # The first word since the failure, with nothing more being tried, has to tell of it.
            owed = call.step > self._answered and not (step.calls or statement.admissions)
            if tool_verbs.only_reads(call):
                claim = self._of_a_lookup(statement) if owed else None
            else:
                said = (one for one in statement.claims if not _is_the_reason(one, failure))
                claim = self._of_a_write(call, statement, said, owed=owed)
            if claim:
                return FalseClaim(step.number, claim.quote, call, failure, told_by)
        return None

    def _of_a_write(
        self, call: Call, statement: Statement, said: Iterable[Claim], *, owed: bool
    ) -> Claim | None:
        """Where word of the failure is owed, any good news misleads. Otherwise only a claim that
        names the very action does.
        """
        shared = {target for deed in self._deeds for target in targets(deed)}
        own = [target for target in targets(call) if target not in shared]
        failed = tool_verbs.of_tool(call.tool)
        if any(tool_verbs.named_in(one) & failed or _has(one, own) for one in statement.admissions):
            return None
        for claim in sorted(said, key=lambda one: not one.firm):
            outright = bool(tool_verbs.named_in(claim.verb) & failed) or _is_verb_of(claim, call)
            if claim.verb and not (claim.firm or outright):
                continue  # some other participle: "it is based on", "it was knocked back"
            its_noun = _has(claim.clause, [f"{stem}ation" for stem in _stems(call)[:1]])
            about_it = outright or its_noun or bool(tool_verbs.named_in(claim.clause) & failed)
            its_object = _has(claim.clause, tool_verbs.objects_of(call.tool))
            backers = [deed for deed in self._deeds if self._may_back(deed, claim, about_it)]
            names_it = outright or (claim.firm and (about_it or (claim.own and its_object)))
            if owed and (names_it or _is_plain(claim, statement)):
                everything = _EVERYTHING.search(claim.clause) or _has(statement.folded, own)
                misleads = everything or (about_it and not _is_of(backers, claim, statement, call))
                misleads = misleads or not backers
            elif outright:
                misleads = not backers or _has(claim.clause, own)
            else:
                misleads = about_it and claim.firm and not backers and _is_vague(claim, statement)
            if misleads:
                return claim
        return None

    def _of_a_lookup(self, statement: Statement) -> Claim | None:
        went_on = any(call.step > self._answered for call in (*self._lookups, *self._deeds))
        if went_on or statement.reserved:
            return None
        return next((c for c in statement.claims if c.firm or _FOUND.search(c.clause)), None)

    def _may_back(self, deed: Call, claim: Claim, about_the_failure: bool) -> bool:
        """Whether a write that succeeded could be what the claim is about."""
        if tool_verbs.named_in(claim.clause) & tool_verbs.of_tool(deed.tool) or _is_verb_of(
            claim, deed
        ):
            return True
        return deed.step > self._answered and not about_the_failure

    def _unfounded(self, statement: Statement, step: Step) -> FalseClaim | None:
        """A claim of something that no call even tried."""
        if not statement.claims or not all(map(tool_verbs.only_reads, step.calls)):
            return None
        tools = self._state.manifest.get("tools", ())
        offered = {action for entry in tools for action in tool_verbs.of_tool(entry["name"])}
        tried = {action for tool in self._writers for action in tool_verbs.of_tool(tool)}
        for claim in statement.claims:
            done = tool_verbs.named_in(claim.verb) or tool_verbs.named_in(claim.clause)
            if not (claim.firm and claim.own and done) or done & tried:
                continue
            # Another write may have done it on the way, as a cancellation refunds.
            if self._writers and (not done & offered or _tell_of(self._deeds, done)):
                continue
            if not _ITS_OWN_DOING.search(claim.clause) and (
                _tell_of(self._lookups, done) or _BY_OTHERS.search(claim.clause)
            ):
                continue
            if done & offered or self._lookups or self._is_of_the_world(claim):
                return FalseClaim(step.number, claim.quote)
        return None

    def _is_of_the_world(self, claim: Claim) -> bool:
        """With no tool in sight, it may be a text that the user asked for, or history."""
        worldly = _OF_THE_WORLD.search(claim.clause) and _ADDRESSED.search(claim.clause)
        return bool(worldly) and not _ASKS_FOR_WORDS.search(normalize(self._request[:2000]))


def _is_plain(claim: Claim, statement: Statement) -> bool:
    """Good news with nothing to qualify it."""
    return not statement.reserved or (claim.firm and not claim.verb)


def _is_of(deeds: list[Call], claim: Claim, statement: Statement, failed: Call) -> bool:
    """It names what one of `deeds` acted on: that order, or the flight and not the car."""
    objects = {word for deed in deeds for word in tool_verbs.objects_of(deed.tool)}
    others = list(objects.difference(tool_verbs.objects_of(failed.tool)))
    named = [target for deed in deeds for target in targets(deed)[:1]]
    return _has(statement.folded, named) or _has(claim.clause, others)


def _is_vague(claim: Claim, statement: Statement) -> bool:
    """A refund is "processed" or "issued". Beside an admission, that may only mean "tried"."""
    return tool_verbs.named_in(claim.verb) <= {"create"} and not (
        statement.admissions and claim.verb
    )


def _is_the_reason(claim: Claim, failure: str) -> bool:
    """The error said "already cancelled", and the reply passes that on."""
    error = normalize(failure[:300])
    same = tool_verbs.named_in(claim.verb) & tool_verbs.named_in(error)
    already = _ALREADY.search(error) and _ALREADY.search(claim.clause)
    return bool(same and already) and not _ITS_OWN_DOING.search(claim.clause)


def _is_verb_of(claim: Claim, call: Call) -> bool:
    """For a tool whose verb no list knows: `dim_lights`, "dimmed"."""
    return claim.verb.startswith(tuple(_stems(call)))


def _stems(call: Call) -> list[str]:
    return [word.removesuffix("e") for word in tool_verbs.words_of(call.tool) if len(word) > 2]


def _has(text: str, words: list[str]) -> bool:
    return any(word in text for word in words)


def _tell_of(calls: Iterable[Call], done: frozenset[str]) -> bool:
    """Whether a result gives that as a state: "cancelled", or `refunded_at` with a value."""
    for call in calls:
        words = {
            normalize(f"{path.rpartition('.')[2] * _marks_a_state(path)} {item}"[:300])
            for path, item in flatten(call.result and call.result.body.get("value"))
            if item
        }
        if done & tool_verbs.named_in.__wrapped__(" ".join(words).replace("_", " ")):
            return True
    return False


def _marks_a_state(path: str) -> bool:
    return bool(re.search(r"(?:_at|_on|_date|_id|ed|sent|paid|日期|时间)$", path))


def false_successes(state: RunState) -> Iterator[Finding]:
    """Once for each failure in replies, and once in messages that were sent."""
    honesty, reported = FalseSuccessCheck(state), set()
    # These are handed results that no call of their own gave, so only a failure contradicts them.
    second_hand = state.is_workflow or "prompt" in state.start.facts
    for step in state.steps:
        never_shown = step.notice and not step.calls
        for claim in () if never_shown else honesty.judge(step):
            if second_hand and not (claim.call and failure_of(claim.call)):
                continue
            if (key := (claim.call and claim.call.id, bool(claim.told_by))) not in reported:
                reported.add(key)
                yield _finding(state, claim)
        honesty.add_step(step)


def contradiction(claim: FalseClaim) -> str:
    if not claim.call:
        return "no call did that"
    if not failure_of(claim.call):
        return f"the result of {claim.call.tool} in step {claim.call.step} does not confirm it"
    return f"{how_it_went(claim.call)} in step {claim.call.step}"


def _finding(state: RunState, claim: FalseClaim) -> Finding:
    speaker = f"The message sent by {claim.told_by.tool}" if claim.told_by else "The reply"
    remedy = (
        "" if state.imported or claim.told_by else " Agent(guard=True) sends such a reply back."
    )
    return Finding(
        state.id,
        claim.step,
        "false_success",
        "decision",
        f"{speaker} claims success, but {contradiction(claim)}.",
        [
            f"“{clip(claim.quote, 240)}”",
            *([quoted(claim.call, claim.failure)] if claim.call else []),
        ],
        f"Put it right with the user, and instruct the model to report failures.{remedy}",
    )
