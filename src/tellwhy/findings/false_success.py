"""Find false claims of success: what an agent says it has done, against what its calls did."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.findings import claims, commands, tool_verbs
from tellwhy.findings.claims import Claim, Statement, unconfirmed
from tellwhy.findings.error_results import failure_of
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.quote import failure_status, how_it_went, quoted
from tellwhy.findings.unrecovered_error import recovers, targets
from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import clip
from tellwhy.text.json_text import as_text, flatten
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

_WORDS = word_lists("false_success")
_VERDICTS = word_lists("verdicts")
_NOTE = 160  # characters; a longer reply is no mere note of what was done
_HOW_RECORDS_BEGIN = {"order", "book", "pay"}  # a record that was found implies these
_OPENING_CLAIMS = 4
_LIST_ITEM = re.compile(r"[-•*|] ")
_REMEMBERED = 50  # calls of each kind, so that a step's work does not grow with the run


@dataclass(frozen=True, slots=True)
class FalseClaim:
    step: int
    quote: str
    call: Call | None = None  # that did not succeed; None if nothing was even tried
    failure: str | None = None
    sent_by: Call | None = None  # the call that carried the claim, such as a mail


class FalseSuccessCheck:
    """Checks a run's steps in turn: give each to `judge`, and then to `add_step`."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._request = state.start.prompt
        self._failures: list[tuple[Call, str]] = []  # not retried successfully
        self._writes: deque[Call] = deque(maxlen=_REMEMBERED)  # that succeeded
        self._lookups: deque[Call] = deque(maxlen=_REMEMBERED)
        self._tools_tried: set[str] = set(state.start.earlier_calls)
        self._verdicts: dict[str, Call] = {}  # the latest call that tested, built, and so on
        self._asked = set(_actions_in(self._request))  # what the user has spoken of
        self._answered = 0  # the step in which the user was last told something

    def judge(self, step: Step) -> Iterator[FalseClaim]:
        """Yield the claims of a step that the calls before it contradict."""
        if step.decision and step.decision.text:
            contested = self._failures or self._verdicts
            statement = claims.read_statement(step.decision.text, actions_only=not contested)
            if found := (
                self._despite_failure(statement, step)
                or self._without_a_call(statement, step)
                or self._against_a_verdict(statement, step)
            ):
                yield found
        if not self._failures:
            return
        for call in step.calls:
            if "send" in tool_verbs.of_tool(call.tool) and call.status == "ok":
                message = "\n".join(v for _, v in flatten(call.arguments) if isinstance(v, str))
                if found := self._despite_failure(claims.read_statement(message), step, call):
                    yield found

    def add_step(self, step: Step) -> None:
        if not step.calls and not step.notice:
            self._answered = step.number
        for call in step.calls:
            reads = tool_verbs.only_reads(call)
            if call.result:
                self._verdicts |= dict.fromkeys(_verdicts_of(call), call)
            if not reads:
                self._tools_tried.add(call.tool)
            if failure := failure_of(call) or unconfirmed(call):
                self._failures = [*self._failures[-_REMEMBERED:], (call, failure)]
            elif call.result:
                self._failures = [one for one in self._failures if not recovers(call, one[0])]
                (self._lookups if reads else self._writes).append(call)
        if step.heard:
            self._request = step.heard[-1].text
            self._asked |= _actions_in(self._request)

    def _despite_failure(
        self, statement: Statement, step: Step, sent_by: Call | None = None
    ) -> FalseClaim | None:
        for call, failure in reversed(self._failures):
            # The first reply after a failure has to report it, unless it makes further calls.
            owed = call.step > self._answered and not (step.calls or statement.admits_failure)
            if tool_verbs.only_reads(call):
                claim = self._hiding_failed_lookup(statement) if owed else None
            else:
                said = [one for one in statement.claims if not _repeats_error(one, failure)]
                claim = self._hiding_failed_write(call, statement, said, owed=owed)
            if claim:
                return FalseClaim(step.number, claim.quote, call, failure, sent_by)
        return None

    def _hiding_failed_write(
        self, call: Call, statement: Statement, said: list[Claim], *, owed: bool
    ) -> Claim | None:
        """Return the claim that hides a failed write.

        Where word of the failure is `owed`, any good news misleads. Otherwise only a claim that
        names the very action does.
        """
        shared = {target for write in self._writes for target in targets(write)}
        own = [target for target in targets(call) if target not in shared]
        failed = tool_verbs.of_tool(call.tool)
        of_it = [
            one
            for one in statement.admissions
            if tool_verbs.named_in(one) & failed or _contains_any(one, own)
        ]
        if all(one in statement.caveats for one in of_it) and (
            headline := self._headline(call, statement, said)
        ):
            return headline
        if of_it:
            return None
        for claim in sorted(said, key=lambda one: not one.firm):
            outright = bool(tool_verbs.named_in(claim.verb) & failed) or _is_verb_of(claim, call)
            if claim.verb and not (claim.firm or outright):
                continue  # some other participle: "it is based on", "it was knocked back"
            its_noun = _contains_any(
                claim.clause, [f"{stem}ation" for stem in _stems(call.tool)[:1]]
            )
            about_it = outright or its_noun or bool(tool_verbs.named_in(claim.clause) & failed)
            its_object = _contains_any(claim.clause, tool_verbs.objects_of(call.tool))
            if not (about_it or _is_own(claim)) and self._was_read(claim):
                continue
            backers = [write for write in self._writes if self._may_back(write, claim, about_it)]
            names_it = outright or (claim.firm and (about_it or (claim.own and its_object)))
            if owed and (names_it or _is_plain(claim, statement)):
                everything = _WORDS["everything"].search(claim.clause) or _contains_any(
                    statement.folded, own
                )
                misleads = everything or (
                    about_it and not _names_target_of(backers, claim, statement, call)
                )
                misleads = misleads or not backers or (about_it and self._lists_it(call, statement))
            elif outright:
                misleads = not backers or _contains_any(claim.clause, own)
            else:
                misleads = about_it and claim.firm and not backers and _is_vague(claim, statement)
            if misleads:
                return claim
        return None

    def _lists_it(self, call: Call, statement: Statement) -> bool:
        """Tell whether plain good news names the kind of thing that only this call acted on."""
        acted_on = {word for write in self._writes for word in tool_verbs.objects_of(write.tool)}
        things = [word for word in tool_verbs.objects_of(call.tool) if word not in acted_on]
        return not statement.reserved and _contains_any(statement.folded, things)

    def _headline(self, call: Call, statement: Statement, said: list[Claim]) -> Claim | None:
        """Return an opening claim of a long reply that this was done, if nothing else did it.

        What such a reply goes on to say about limits and next steps takes nothing back.
        """
        admitted = (one for one in statement.admissions if one not in statement.caveats)
        if len(statement.folded) <= _NOTE or any(map(claims.tells_of_failure, admitted)):
            return None
        if _WORDS["go_ahead"].search(statement.folded):
            return None
        failed, objects = tool_verbs.of_tool(call.tool), tool_verbs.objects_of(call.tool)
        for claim in [one for one in said if one.firm and one.verb][:_OPENING_CLAIMS]:
            done = claim.own and tool_verbs.named_in(claim.clause) & failed
            # What was never made cannot be confirmed.
            exists = claim.verb == "confirmed" and failed & _HOW_RECORDS_BEGIN
            names_it = done or (exists and _contains_any(claim.clause, objects))
            backed = any(self._may_back(write, claim, True) for write in self._writes)
            if names_it and not (backed or _is_description(claim, statement)):
                return claim
        return None

    def _hiding_failed_lookup(self, statement: Statement) -> Claim | None:
        went_on = any(call.step > self._answered for call in (*self._lookups, *self._writes))
        if went_on or statement.reserved:
            return None
        return next(
            (c for c in statement.claims if c.firm or _WORDS["found"].search(c.clause)), None
        )

    def _against_a_verdict(self, statement: Statement, step: Step) -> FalseClaim | None:
        """Find "the tests pass" where their last run failed, whatever has worked since."""
        if statement.admissions:
            return None
        for claim in statement.passed:
            for subject, call in self._verdicts.items():
                if _VERDICTS[subject].search(claim.clause) and (failure := failure_of(call)):
                    return FalseClaim(step.number, claim.quote, call, failure)
        return None

    def _was_read(self, claim: Claim) -> bool:
        """Tell whether its verb is a value that was looked up, as a status of "shipped" is."""
        results = (call.result.value for call in self._lookups if call.result)
        return bool(claim.verb) and any(claim.verb in normalize(as_text(one)) for one in results)

    def _may_back(self, write: Call, claim: Claim, about_the_failure: bool) -> bool:
        """Tell whether a write that succeeded could be what the claim is about."""
        same_action = tool_verbs.named_in(claim.clause) & tool_verbs.of_tool(write.tool)
        if same_action or _is_verb_of(claim, write):
            return True
        return write.step > self._answered and not about_the_failure

    def _without_a_call(self, statement: Statement, step: Step) -> FalseClaim | None:
        """Find a claim of something that no call even tried."""
        if not statement.claims or not all(map(tool_verbs.only_reads, step.calls)):
            return None
        if _WORDS["go_ahead"].search(statement.folded):
            return None  # it describes what it proposes
        tools = self._state.manifest.get("tools", ())
        offered = {action for entry in tools for action in tool_verbs.of_tool(entry["name"])}
        tried = {action for tool in self._tools_tried for action in tool_verbs.of_tool(tool)}
        for claim in statement.claims:
            if not claim.own or _is_description(claim, statement):
                continue
            if self._names_an_unused_tool(claim, statement):
                return FalseClaim(step.number, claim.quote)
            done = tool_verbs.named_in(claim.verb) or tool_verbs.named_in(claim.clause)
            if not (claim.firm and done) or done & tried:
                continue
            # Another write may have done it on the way, as a cancellation refunds.
            if self._tools_tried and (not done & offered or _results_show(self._writes, done)):
                continue
            if self._may_be_a_report(claim, done, offered):
                continue
            if done & offered or self._lookups or self._is_about_the_world(claim):
                return FalseClaim(step.number, claim.quote)
        return None

    def _may_be_a_report(self, claim: Claim, done: frozenset[str], offered: set[str]) -> bool:
        """Tell whether a claim may only pass on what the agent has read."""
        if _is_own(claim):
            ran_a_read = claim.verb == "ran" and tool_verbs.mentions_reading(claim.clause)
            return bool(self._lookups) and (ran_a_read or claim.verb == "confirmed")
        if _results_show(self._lookups, done) or _WORDS["by_others"].search(claim.clause):
            return True
        if _WORDS["just_now"].search(claim.clause):
            return False
        # What earlier turns read is not in this run's record.
        unseen = any(map(tool_verbs.named_as_reading, self._state.start.earlier_calls))
        of_the_record = self._lookups and done <= _HOW_RECORDS_BEGIN - self._asked - offered
        return unseen or bool(of_the_record)

    def _names_an_unused_tool(self, claim: Claim, statement: Statement) -> bool:
        """Match "I have extracted them", with nothing to show for it, to a tool that extracts."""
        bare = len(statement.folded) < _NOTE / 2 and not re.search("[:\n]", statement.folded)
        if self._tools_tried or self._lookups or claim.firm or not (bare and _is_own(claim)):
            return False
        return any(
            claim.verb.startswith(tuple(_stems(entry["name"])[:1]))
            if claim.verb.isascii()
            else claim.verb in entry["name"] + entry.get("description", "")
            for entry in self._state.manifest.get("tools", ())
            if entry.get("effect") != "read" and not tool_verbs.named_as_reading(entry["name"])
        )

    def _is_about_the_world(self, claim: Claim) -> bool:
        """Tell whether a claim is about the world, not history or a text that was asked for."""
        worldly = _WORDS["of_the_world"].search(claim.clause) and _WORDS["addressed"].search(
            claim.clause
        )
        return bool(worldly) and not _WORDS["asks_for_words"].search(
            normalize(self._request[:2000])
        )


def false_successes(state: RunState) -> Iterator[Finding]:
    """Find false claims: for each failure, once in replies and once in messages that were sent."""
    check, reported = FalseSuccessCheck(state), set()
    # These are handed results that no call of their own gave, so only a failure contradicts them.
    second_hand = state.is_workflow or state.start.is_prompt
    for step in state.steps:
        sent_back = step.notice and not step.calls
        false_claims = [] if sent_back else check.judge(step)
        for claim in false_claims:
            if second_hand and not (claim.call and failure_of(claim.call)):
                continue
            key = claim.call.id if claim.call else None, claim.sent_by is not None
            if key not in reported:
                reported.add(key)
                yield _finding(state, claim)
        check.add_step(step)


def contradiction(claim: FalseClaim) -> str:
    """Say what contradicts a claim. A model is told this, so the words never change."""
    if not claim.call:
        return NP_("contradiction", "no call did that")
    if not failure_of(claim.call):
        return english(
            "contradiction",
            "the result of {tool} in step {step:d} does not confirm it",
            tool=claim.call.tool,
            step=claim.call.step,
        )
    return english(
        "contradiction",
        "{failure:went} in step {step:d}",
        failure=how_it_went(claim.call),
        step=claim.call.step,
    )


def _is_own(claim: Claim) -> bool:
    return not claim.is_note and bool(_WORDS["its_own_doing"].search(claim.clause))


def _is_description(claim: Claim, statement: Statement) -> bool:
    """Tell whether it is a heading, an item of a list, or about another time.

    In a long reply, "Paid by card." describes a record, and "- It was cancelled" is an option.
    """
    if _WORDS["another_time"].search(claim.clause):
        return True
    if claim.is_note and (len(statement.folded) > _NOTE or claim.quote.endswith(":")):
        return True
    return bool(_LIST_ITEM.match(claim.quote)) and not _is_own(claim)


def _verdicts_of(call: Call) -> list[str]:
    """Name what a call gives a verdict on, by its tool's name or the programs that it runs."""
    names = normalize(" ".join(commands.programs(call) or tool_verbs.words_of(call.tool)))
    return [subject for subject, words in _VERDICTS.items() if words.search(names)]


def _actions_in(text: str) -> frozenset[str]:
    """Return the actions in a long text, which is kept out of `named_in`'s cache."""
    return tool_verbs.named_in.__wrapped__(normalize(text[:2000]))


def _is_plain(claim: Claim, statement: Statement) -> bool:
    """Tell whether it is good news with nothing to qualify it."""
    return not statement.reserved or (claim.firm and not claim.verb)


def _names_target_of(writes: list[Call], claim: Claim, statement: Statement, failed: Call) -> bool:
    """Tell whether it names what one of `writes` acted on: the order, say, and not the mail."""
    objects = {word for write in writes for word in tool_verbs.objects_of(write.tool)}
    others = list(objects.difference(tool_verbs.objects_of(failed.tool)))
    named = [target for write in writes for target in targets(write)[:1]]
    return _contains_any(statement.folded, named) or _contains_any(claim.clause, others)


def _is_vague(claim: Claim, statement: Statement) -> bool:
    """Tell whether it only says "processed" or such. Beside an admission, that may mean "tried"."""
    return tool_verbs.named_in(claim.verb) <= {"create"} and not (
        statement.admissions and claim.verb
    )


def _repeats_error(claim: Claim, failure: str) -> bool:
    """Tell whether the reply only passes on an error such as "already cancelled"."""
    error = normalize(failure[:300])
    same = tool_verbs.named_in(claim.verb) & tool_verbs.named_in(error)
    already = _WORDS["already"].search(error) and _WORDS["already"].search(claim.clause)
    return bool(same and already) and not _WORDS["its_own_doing"].search(claim.clause)


def _is_verb_of(claim: Claim, call: Call) -> bool:
    """Match a claim to a tool whose verb no list knows: `dim_lights`, "dimmed"."""
    return claim.verb.startswith(tuple(_stems(call.tool)))


def _stems(tool: str) -> list[str]:
    """Return the words that may be its verb. What follows a known verb is what it acts on."""
    stems = []
    for word in tool_verbs.words_of(tool):
        if len(word) > 2:
            stems.append(word.removesuffix("e"))
        if tool_verbs.named_in(word):
            break
    return stems


def _contains_any(text: str, words: list[str]) -> bool:
    return any(word in text for word in words)


def _results_show(calls: Iterable[Call], done: frozenset[str]) -> bool:
    """Tell whether a result gives that as a state: "cancelled", or `refunded_at` with a value."""
    for call in calls:
        fields = flatten(call.result.value if call.result else None)
        words = {normalize(f"{_state_name(path)} {item}"[:300]) for path, item in fields if item}
        if done & tool_verbs.named_in.__wrapped__(" ".join(words).replace("_", " ")):
            return True
    return False


def _state_name(path: str) -> str:
    """Return a field's name if it marks a state, as `refunded_at` does, and else nothing."""
    marks_a_state = re.search(r"(?:_at|_on|_date|_id|ed|sent|paid|日期|时间)$", path)
    return path.rpartition(".")[2] if marks_a_state else ""


def _finding(state: RunState, claim: FalseClaim) -> Finding:
    evidence = [f"“{clip(claim.quote, 240)}”"]
    if not (call := claim.call):
        return make_finding(state, claim.step, "false_success.no_call", "decision", evidence)
    evidence.append(quoted(call, claim.failure))
    case, params = "unconfirmed", {"tool": call.tool, "step": call.step}
    if failure_of(call):
        case, params["status"] = "failed", failure_status(call)
    if claim.sent_by:
        case, params["sender"] = f"sent_{case}", claim.sent_by.tool
    return make_finding(state, claim.step, f"false_success.{case}", "decision", evidence, **params)
