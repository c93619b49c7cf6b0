"""What a policy would have said about past calls, had it been live. No tool runs."""

import heapq
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any

from tellwhy.events.kinds import CallChecked, CallResult
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.gate.conversation import Conversation
from tellwhy.gate.gate import OWN_RULES, charges_in, judgement_of
from tellwhy.gate.recorder import Recorder
from tellwhy.gate.session import Session, recorded_sum
from tellwhy.gate.settings import GateConfig
from tellwhy.policy.call_history import had_no_effect
from tellwhy.policy.functions import PolicyFunction
from tellwhy.policy.limits import Charge
from tellwhy.policy.policy import VERDICTS, Judgement, Policy
from tellwhy.storage.records import After, Records
from tellwhy.storage.store import Store, skip_damaged
from tellwhy.text.json_text import Json
from tellwhy.threads import BackgroundTask

_MOST_CONVERSATIONS = 256  # kept folded
_STARTS = """SELECT id, coalesce(started_at, recorded_at) AS began FROM runs
    WHERE id NOT IN (SELECT id FROM summaries WHERE is_child = 1) ORDER BY began, recorded_at"""

_Line = list[tuple[RunState, Call]]  # the delegating calls from the top run down, then the call


@dataclass
class _Team:
    """A run and its sub-agents, and how far their calls have been judged."""

    holders: set[str]  # the runs whose policy is the one under test
    is_listed: bool  # else it came before the chosen time, and only spends limits
    ahead: deque[_Line]
    after: After | None = None
    earlier: Conversation | None = None
    sessions: dict[str, tuple[Session, int]] = field(default_factory=dict)  # with the steps taken
    changes: list[Json] = field(default_factory=list)


class Backtest:
    """Judges calls in the order of time, through the same sessions as a live run.

    Args:
        since: Only the runs from this timestamp on.
        agent: Only this agent's runs.
        now: What conditions read as `now`. Default: the time of each call.
        deps: For a function of the application's, where its answer is not on record.
    """

    def __init__(
        self,
        store: Store,
        policy: Policy,
        *,
        since: str = "",
        agent: str | None = None,
        now: datetime | None = None,
        deps: Any = None,
    ) -> None:
        # judged, unrecorded, undecided, log_only, asked_today, in_later_turns, untimed
        self.tally: Counter[str] = Counter()
        self._store, self._policy, self._now, self._deps = store, policy, now, deps
        self._listed = set(store.ids(since, agent))
        has_limits = any(rule.limit for rule in policy.rules)
        self._chosen = set(store.ids("", agent)) if has_limits and since else self._listed
        self._tools: set[str] = set()
        self._results: dict[str, dict[str, CallResult]] = defaultdict(dict)  # as they would be
        self._records = Records(store, self._adjust)
        self._conversations: OrderedDict[str, Conversation] = OrderedDict()
        self._charges: dict[str, deque[tuple[float, Decimal]]] = defaultdict(deque)
        self._sums: dict[str, Decimal] = defaultdict(Decimal)

    @property
    def runs(self) -> int:
        return len(self._listed)

    @property
    def idle_rules(self) -> list[str]:
        """The rules that covered no call, as one with a misspelt tool does."""
        return [r.name for r in self._policy.rules if not any(map(r.covers, self._tools))]

    @property
    def one_turn_warning(self) -> str | None:
        return self._policy.one_turn_warning if self.tally["in_later_turns"] else None

    def changes(
        self, damaged: list[str] | None = None, tick: Callable[[int], None] = lambda _: None
    ) -> Iterator[Json]:
        """Yield each changed verdict, run by run. A damaged run goes to `damaged`, or raises."""
        due: list[tuple[str, int, _Team]] = []  # each team by the time of its next call
        unsent: deque[_Team] = deque()
        for number, (id, began) in enumerate(self._tops()):
            self._judge_until(began, due)
            while unsent and not unsent[0].ahead:
                yield from unsent.popleft().changes
            load = self._store.load
            for run in [load(id)] if damaged is None else skip_damaged(load, [id], damaged):
                unsent.append(team := self._team(run))
                if team.ahead:
                    heapq.heappush(due, (_check_of(team.ahead[0]).time, number, team))
                tick(sum(one.id in self._listed for one in run.team()))
        self._judge_until(None, due)
        yield from (change for team in unsent for change in team.changes)

    def _tops(self) -> list[tuple[str, str]]:
        """List the top-level run of each chosen run, with when it began, oldest first."""
        if not self._chosen:
            return []
        starts = {row["id"]: row["began"] for row in self._store.select(_STARTS)}
        tops = {id if id in starts else self._store.root(id) for id in self._chosen}
        return [(id, began) for id, began in starts.items() if id in tops]

    def _team(self, top: RunState) -> _Team:
        chosen = [run for run in top.team() if run.id in self._chosen]
        holders = {run.id for run in chosen if run.start.policy_version}
        if not holders:  # none had a policy: the topmost get it, and it covers their sub-agents
            holders = {run.id for run in chosen if run.works_for not in self._chosen}
        lines = [line for line in _lines(top, []) if any(run.id in holders for run, _ in line)]
        if any(_check_of(line).seen for line in lines):  # some went on side by side
            lines.sort(key=lambda line: _check_of(line).time)
        return _Team(holders, any(run.id in self._listed for run in chosen), deque(lines))

    def _judge_until(self, time: str | None, due: list[tuple[str, int, _Team]]) -> None:
        while due and (time is None or due[0][0] <= time):
            _, number, team = heapq.heappop(due)
            self._judge(team, team.ahead.popleft())
            if team.ahead:
                heapq.heappush(due, (_check_of(team.ahead[0]).time, number, team))
            else:
                team.sessions, team.earlier = {}, None

    def _judge(self, team: _Team, line: _Line) -> None:
        (run, call), check = line[-1], _check_of(line)
        if not check.has_arguments:
            self.tally["unrecorded"] += team.is_listed
            return
        session, then = self._session(team, line), datetime.fromisoformat(check.time)
        assessed = session.assess_again(call, check, self._now or then, partial(self._ask, session))
        used = partial(recorded_sum, check) if call.inherited else partial(self._used, then)
        judgement = judgement_of(assessed, used)
        if team.is_listed:
            self._count(line, judgement)
            if _differs(team, line, judgement):
                self._change(team, run, call, judgement)
        ran = call.ran or call.status == "ok"
        had_effect = ran and not (call.result and had_no_effect(call.result))
        if had_effect and not (call.inherited or call.stubbed):
            for counter, amount in charges_in(assessed).items():
                self._charges[counter].append((then.timestamp(), amount))
                self._sums[counter] += amount

    def _session(self, team: _Team, line: _Line) -> Session:
        """Return the session of a call's run, as it stood when that call was judged."""
        top, time = line[0][0], _check_of(line).time
        after = self._records.before([top.start, *(e for e in top.launches if e.time <= time)])
        if after != team.after:
            team.after, team.earlier, team.sessions = after, self._earlier(top, after), {}
        parent = None
        for run, call in line:
            if run.id not in team.sessions:
                team.sessions[run.id] = self._open(team, run, parent), 0
            session, taken = team.sessions[run.id]
            for step in run.steps[taken : call.step - 1]:
                session.add_step(step)
            team.sessions[run.id], parent = (session, call.step - 1), (session, call)
        return session

    def _open(self, team: _Team, run: RunState, parent: tuple[Session, Call] | None) -> Session:
        config = GateConfig(
            name=run.start.agent,
            attributes=run.manifest.get("attributes", {}) | {"name": run.start.agent},
            policy=self._policy if run.id in team.holders else None,
            deps=self._deps,
        )
        recorder = Recorder.read_only(run)
        if team.earlier and not parent:
            recorder.continue_from(team.earlier)
        return Session(config, recorder, parent)

    def _earlier(self, run: RunState, after: After) -> Conversation | None:
        if not after:
            return None
        self._records.add_kept_by(run.annotations)
        key, mask = run.start.conversation_key or run.id, run.start.manifest.get("mask")
        known = self._conversations.pop(key, None)
        if known and known.mask == mask:
            self._conversations[key] = known.caught_up(self._records, after)
        else:
            self._conversations[key] = Conversation.load(self._records, after, mask)
        if len(self._conversations) > _MOST_CONVERSATIONS:
            self._conversations.popitem(last=False)
        return self._conversations[key]

    def _ask(self, session: Session, function: PolicyFunction, arguments: list[Any]) -> Json:
        self.tally["asked_today"] += 1
        return BackgroundTask(function.answer(arguments, session.context)).result()

    def _used(self, now: datetime, charge: Charge) -> Decimal:
        charges = self._charges[charge.counter]
        while charge.seconds and charges and charges[0][0] <= now.timestamp() - charge.seconds:
            self._sums[charge.counter] -= charges.popleft()[1]
        return self._sums[charge.counter]

    def _count(self, line: _Line, judgement: Judgement) -> None:
        top, its_call = line[0]
        self._tools.add(line[-1][1].tool)
        heard = (one for step in top.steps[: its_call.step - 1] for one in step.heard)
        self.tally.update(
            judged=1,
            undecided=judgement.undecided,
            log_only=judgement.would_be is not None,
            untimed=_check_of(line).untimed and not self._now and self._policy.reads_clock,
        )
        if not self.tally["in_later_turns"]:
            is_later = (top.start.turn or 1) > 1 or top.start.history or top.start.earlier
            self.tally["in_later_turns"] += bool(is_later) or any(m.role == "user" for m in heard)

    def _change(self, team: _Team, run: RunState, call: Call, judgement: Judgement) -> None:
        """List a changed verdict, and leave the call as it would have gone."""
        if judgement.verdict == "block":
            self._results[run.id][call.id] = CallResult(call=call.id, status="blocked")
        elif not call.ran and not call.stubbed:  # it is taken to have been approved, and to work
            self._results[run.id][call.id] = CallResult(call=call.id, status="ok")
        self._adjust(run)
        team.changes.append(
            {
                "run_id": run.id,
                "step": call.step,
                "tool": call.tool,
                "arguments": call.arguments,
                "before": call.intent and call.intent.verdict,
                "after": judgement.verdict,
                "rule": judgement.rule,
                "reason": judgement.reason or None,
                "undecided": judgement.undecided,
            }
        )

    def _adjust(self, run: RunState) -> None:
        for id, result in self._results.get(run.id, {}).items():
            if (call := run.calls.get(id)) and (call.result or run.status != "waiting"):
                call.result = result


def _lines(run: RunState, above: _Line) -> Iterator[_Line]:
    """Yield each call that a policy judges, followed by those that a sub-agent made for it."""
    for call in (call for step in run.steps for call in step.calls):
        line = [*above, (run, call)]
        if call.intent and (call.intent.verdict or run.imported):
            yield line
        if (child := run.children.get(call.child or "")) and child.works_for == run.id:
            yield from _lines(child, line)


def _check_of(line: _Line) -> CallChecked:
    check = line[-1][1].intent
    assert check
    return check


def _differs(team: _Team, line: _Line, judgement: Judgement) -> bool:
    """A verdict that came from elsewhere than the policy under test can only get stricter."""
    check = _check_of(line)
    others = (run.manifest.get("policy", {}) for run, _ in line if run.id not in team.holders)
    stands = check.rule in OWN_RULES or any(
        check.rule in (rule["name"] for rule in policy.get("rules", ()))
        or (check.rule is None and check.verdict == policy.get("default"))
        for policy in others
    )
    change = VERDICTS.index(judgement.verdict) - VERDICTS.index(check.verdict or "allow")
    return change > 0 or (change < 0 and not stands)
