"""`Journal`: what operators and auditors do with recorded runs, from any process."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

from tellwhy.diagnosis.instruction_review import can_be_reviewed, review_instructions
from tellwhy.diagnosis.outliers import outliers
from tellwhy.diagnosis.reflect import correct, reflect
from tellwhy.errors import UsageError
from tellwhy.events.approvers import Signer
from tellwhy.events.event import timestamp, without_empty
from tellwhy.events.kinds import OPEN, Status
from tellwhy.events.model_protocol import Model
from tellwhy.events.pending import Approval, unmasked_approval
from tellwhy.explain.calibration import calibrate
from tellwhy.explain.dialogue import turns_to
from tellwhy.explain.diff import compare
from tellwhy.explain.drift import working_history
from tellwhy.findings.custom_checks import CustomChecks
from tellwhy.findings.finding import Finding
from tellwhy.findings.registry import findings
from tellwhy.gate import approvals, inbox
from tellwhy.importers.importer import Imported, Importer, files_in
from tellwhy.models.names import Models, resolve
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven, PolicySource
from tellwhy.replay.backtest import Backtest
from tellwhy.retention.erasure import erase, plan_erasure
from tellwhy.retention.prune import plan_prune, prune
from tellwhy.run import Run
from tellwhy.storage import conversation_keys, stats, verification
from tellwhy.storage.copy_to_server import copy_to_server
from tellwhy.storage.db.database import own_connection
from tellwhy.storage.db.location import Db, locate
from tellwhy.storage.run_search import search
from tellwhy.storage.stats import Period
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json, plain, plain_mapping
from tellwhy.text.recorded import english
from tellwhy.threads import BackgroundTask


class Journal:
    """The runs in one database. `db` defaults to `TELLWHY_DB`, else tellwhy.db.

    Reading a run verifies its chain, and raises if it is damaged.
    An answer is only recorded. `Agent.resume` carries the run on.
    """

    def __init__(self, db: Db | None = None) -> None:
        self._store = Store(locate(db))

    def run(self, run_id: str) -> Run:
        """By its id, the start of one, or "last". A typed answer comes as plain JSON."""
        return Run(self._store.load(self._store.find(run_id)))

    def runs(
        self,
        *,
        user: str | int | None = None,
        conversation: str | None = None,
        agent: str | None = None,
        status: Status | None = None,
        limit: int = 50,
    ) -> list[Run]:
        """The runs that match all that is given, newest first. `user` is a `user["id"]`."""
        ids = search(
            self._store, limit, user=user, conversation=conversation, agent=agent, status=status
        )
        return [Run(self._store.load(id)) for id in ids]

    def approvals(self) -> list[Approval]:
        """What runs are waiting for, oldest first. A damaged run is left out, with a warning."""
        return self._approvals(None)

    def approve(
        self,
        approval_id: str,
        *,
        by: str,
        note: str = "",
        private_note: str = "",
        arguments: Mapping[str, Any] | None = None,
    ) -> Run:
        """Let that one call run, once. The model is given the `note`, and never a `private_note`.

        `arguments` replace those of the same names, and the policy judges the changed call.
        """
        changes = plain_mapping(arguments, "arguments")
        return Run(
            approvals.decide(
                self._store, approval_id, True, Signer(by), note, private_note, changes
            )
        )

    def deny(self, approval_id: str, *, by: str, note: str = "", private_note: str = "") -> Run:
        """Refuse the call. The model is told, with the `note` and without the `private_note`."""
        return Run(
            approvals.decide(self._store, approval_id, False, Signer(by), note, private_note)
        )

    def reply(self, approval_id: str, text: str, *, by: str) -> Run:
        """Answer a question. In place of a confirmation, it declines the call."""
        return Run(approvals.reply(self._store, approval_id, text, Signer(by)))

    def resolve(
        self, approval_id: str, *, happened: bool, by: str, result: Any = None, note: str = ""
    ) -> Run:
        """Say whether a write of unknown outcome took effect. If it did not, it is made again."""
        if not isinstance(happened, bool):
            raise UsageError(f"happened is True or False, not {happened!r}.")
        if result is not None and not happened:
            raise UsageError(
                english("error", "A call that did not happen has no result. Leave the result out.")
            )
        told = plain(result, "result")
        return Run(approvals.resolve(self._store, approval_id, happened, told, Signer(by), note))

    def cancel(self, run_id: str, *, by: str, note: str = "") -> Run:
        """End a run for good. One whose process is too busy to answer ends at its next event."""
        return Run(approvals.cancel(self._store, self._store.find(run_id), by, note))

    def import_runs(self, *paths: str | os.PathLike[str]) -> Imported:
        """Other frameworks' runs, from files or folders. A broken record is named in `problems`."""
        return Importer(self._store).run(files_in(path_of(path) for path in paths))

    def check(
        self,
        *run_ids: str,
        below: float | None = None,
        checks: Iterable[Callable[[Run], object]] = (),
        model: Models | None = None,
    ) -> list[Finding]:
        """The findings of these runs, or of all. `below` is the confidence that counts as low.

        `checks` are the application's own, as an `Agent` takes them. A `model` checks each run
        against its instructions, and only its review is recorded.
        """
        _check_confidence(below)  # before any model is paid
        own, ids = CustomChecks(checks, Run), self._chosen(run_ids)
        if model:
            reviewers = resolve(model)
            for id in ids:
                self._review(id, reviewers)
        return [finding for id in ids for finding in self._check(id, below, own)]

    def feedback(
        self, run_id: str, *, good: bool, by: str, step: int | None = None, note: str = ""
    ) -> Run:
        """Record a person's judgement of a run, or of one step. The latest counts."""
        id = self._store.find(run_id)
        return Run(approvals.judge(self._store, id, step, good, by, note))

    def calibrate(self, *, error_rate: float = 0.05, agent: str | None = None) -> Json:
        """Each kind of confidence against the feedback, and the `min_confidence` for that rate."""
        if not 0 < error_rate < 1:
            raise UsageError(f"The error rate is a share such as 0.05, not {error_rate!r}.")
        return calibrate(map(self._store.load, self._store.judged(agent)), error_rate)

    def diff(self, first: str, second: str) -> Json:
        """Two runs' steps in pairs, with their differences and where they part.

        `conversation` pairs the user's messages too, and the turns before each run.
        """
        runs = [*map(self._store.load_complete, (first, second))]
        return compare(*(turns_to(self._store, run, self._store.load_alone) for run in runs))

    def outliers(self, *run_ids: str) -> list[Json]:
        """For runs of one task, how far each one's writes are from the others', and from where.

        A run counts with the turns before it. A `score` is from 0, if all changed the same, to 1.
        """
        return [one.as_json() for one in outliers(self._store, run_ids)]

    def backtest(
        self,
        policy: PolicyGiven,
        *,
        since: datetime | None = None,
        agent: str | None = None,
        now: datetime | None = None,
        policy_functions: PolicyFunctions = (),
    ) -> list[Json]:
        """The past calls on which this policy, had it been live, gives another verdict.

        `now` is its clock, in place of each call's own time. One of the `policy_functions` is
        called only where its answer is not on record.
        """
        test = self._backtest(policy, since, agent, now, policy_functions, None)
        changes = [*test.changes()]
        if test.one_turn_warning:
            logging.getLogger("tellwhy").warning("%s", test.one_turn_warning)
        return changes

    def reflect(
        self, run_id: str, *, model: Models | None = None, against: Iterable[str] = ()
    ) -> Json:
        """Report on a run from its record, and record that. A `model` adds its review.

        Its writes are compared with those of other runs of its task: `against`, or else recent
        ones that were asked the very same.
        """
        run, models = self._store.load_complete(run_id), resolve(model) if model else []
        others = [against] if isinstance(against, str) else [*against]
        report = BackgroundTask(reflect(self._store, run, models, others)).result()
        return self._remember(report)

    def correct(
        self,
        run_id: str,
        *,
        step: int,
        because: str,
        by: str,
        component: str = "decision",
        outcome: str | None = None,
    ) -> Json:
        """Name a run's true root cause. The report becomes an example for later ones."""
        run = self._store.load_complete(run_id)
        return self._remember(correct(self._store, run, step, because, component, outcome, by))

    def working_memory(self, run_id: str) -> Json:
        """A run's goal, constraints, steps and plan, and their history over its conversation."""
        run = self._store.load_complete(run_id)
        key = run.start.conversation_key
        ids = self._store.conversation(key)[::-1] if key else [run.id]
        return working_history([*map(self._store.load, ids[: ids.index(run.id)]), run])

    def receipt(self) -> Json:
        """Keep this where the journal's writers cannot change it, for `verify`."""
        with own_connection(self._store.location) as connection:
            return verification.receipt(connection)

    def verify(
        self, *, against: Mapping[str, Any] | str | os.PathLike[str] | None = None
    ) -> verification.Verification:
        """Check every chain, and a receipt or its file if one is given."""
        if isinstance(against, str | os.PathLike):
            against = verification.read_receipt(path_of(against))
        return verification.verify(self._store.location, against)

    def migrate(self, url: str) -> verification.Verification:
        """Copy this SQLite journal into an empty PostgreSQL database, and verify the copy."""
        return copy_to_server(self._store.location, locate(url))

    def stats(
        self,
        *,
        since: datetime | None = None,
        agent: str | None = None,
        by: Period | None = None,
    ) -> Json:
        """Calls by verdict, over time and by version; failures, weak actions and spending."""
        if by not in (None, *get_args(Period)):
            raise UsageError(f"by is minute, hour, day or month, not {by!r}.")
        store, start = self._store, timestamp(since) if since else ""
        return stats.stats(store, start, agent, by) | stats.patterns(store, start, agent)

    def erase(
        self,
        *run_ids: str,
        conversation: str | None = None,
        by: str = "",
        note: str = "",
        dry_run: bool = False,
        shrink: bool = True,
    ) -> Json:
        """Erase all that was said in these runs or this conversation, and every copy of it."""
        store, signed = self._store, _signature(by, note)
        named = [*map(store.find, run_ids)]
        if conversation is not None:
            conversation = checked_name(conversation, "conversation")
            if key := conversation_keys.find(store, conversation):
                named += store.conversation(key)
        erasure = plan_erasure(store, named, conversation)
        if not (erasure.runs or erasure.memories):
            if conversation is None:
                raise UsageError(english("error", "Name a run, so nothing was erased."))
            raise UsageError(
                english(
                    "error",
                    "There is no conversation {conversation}, or no longer, so nothing was erased.",
                    conversation=conversation,
                )
            )
        if not dry_run:
            erase(store, erasure, signed, conversation)
        return asdict(erasure) | {
            "dry_run": dry_run,
            "purged": not dry_run and store.purge(rewrite=shrink),
        }

    def prune(
        self,
        older_than: timedelta,
        *,
        keep: float = 0.1,
        slow: timedelta = timedelta(minutes=1),
        by: str = "",
        dry_run: bool = False,
        shrink: bool = True,
    ) -> Json:
        """Drop the detail of old runs, except of notable ones and of the share to `keep`."""
        if not (isinstance(older_than, timedelta) and older_than >= timedelta() and 0 <= keep <= 1):
            raise UsageError("The age is a span such as 7 days, and keep a share from 0 to 1.")
        store, signed = self._store, _signature(by, "")
        before = timestamp(datetime.now(UTC) - min(older_than, timedelta(days=365_000)))
        pruning, size = plan_prune(store, before, keep, slow.total_seconds()), store.size()
        if not dry_run:
            prune(store, pruning, signed)
            store.purge(rewrite=shrink)
        sizes = {"bytes_before": size, "bytes_after": store.size()}
        return {"dropped": pruning.dropped, "kept": pruning.reasons, "dry_run": dry_run, **sizes}

    def __repr__(self) -> str:
        return f"Journal({str(self._store.location)!r})"

    def _approvals(self, damaged: list[str] | None) -> list[Approval]:
        found = inbox.requests(self._store, self._store.load, damaged)
        return [unmasked_approval(run, approval) for run, approval in found]

    def _remember(self, report: Json) -> Json:
        from tellwhy.runtime.save_memories import remember_reflection  # it loads numpy

        remember_reflection(self._store, self._store.load(report["run_id"]))
        return report

    def _chosen(self, names: Iterable[str]) -> list[str]:
        """Return the ids of the named runs and their sub-agents', or of all if none is named."""
        runs = (self._store.load(self._store.find(name)) for name in names)
        return [*dict.fromkeys(one.id for run in runs for one in run.team())] or self._store.ids()

    def _backtest(
        self,
        policy: PolicyGiven,
        since: datetime | None,
        agent: str | None,
        now: datetime | None,
        functions: Iterable[Any],
        deps: Any,
    ) -> Backtest:
        """The policy is read without schemas, since past runs may have had others, or none."""
        if now is not None and not isinstance(now, datetime):
            raise UsageError(f"now is a datetime, not {now!r}.")
        return Backtest(
            self._store,
            PolicySource(policy, None, None, functions).current(),
            since=timestamp(since) if since else "",
            agent=agent,
            now=now and now.astimezone(UTC),
            deps=deps,
        )

    def _review(self, run_id: str, models: Sequence[Model]) -> bool:
        """Have a run checked against its instructions, and tell whether it could be."""
        if not can_be_reviewed(run := self._store.load(run_id)):
            return False
        BackgroundTask(review_instructions(self._store, run, models)).result()
        return True

    def _check(self, run_id: str, below: float | None, own: CustomChecks) -> list[Finding]:
        _check_confidence(below)
        run = self._store.load(run_id)
        found = findings(run, below=below)
        if not own or run.lost or run.status in OPEN:
            return found
        others = [finding for finding in found if finding.params.get("check") not in own.names]
        fresh = BackgroundTask(own.findings(run)).result()
        return sorted([*others, *fresh], key=lambda finding: finding.step)


def _check_confidence(below: float | None) -> None:
    if below is not None and not 0 <= below <= 1:
        raise UsageError(f"A confidence is from 0 to 1, not {below!r}.")


def _signature(by: str, note: str) -> Json:
    approvals.check_signature(by := by or approvals.login(), note)
    return without_empty(by=by, note=note)
