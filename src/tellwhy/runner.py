"""What an `Agent` does behind its public face: begin, queue, resume and fork runs."""

import copy
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from tellwhy.core.errors import RunHeld, UsageError
from tellwhy.core.events import present, run_id
from tellwhy.core.jsontext import Json
from tellwhy.core.model import Model
from tellwhy.core.state import RunState
from tellwhy.core.wording import checked_name, clip
from tellwhy.db.connection import Duplicate
from tellwhy.db.location import Db, locate
from tellwhy.journal.store import Store
from tellwhy.models.naming import Models, resolve
from tellwhy.replay import forks
from tellwhy.run import Run
from tellwhy.runtime import interventions, launch, resuming, settings
from tellwhy.runtime.announcing import announce
from tellwhy.runtime.children import work_for
from tellwhy.runtime.conversations import Turn, next_turn
from tellwhy.runtime.equipment import Equipment
from tellwhy.runtime.interventions import login
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recorder import Listener, Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.team import Delegate, Parent

_REQUEST = ("prompt", "user", "conversation")


class Runner:
    def __init__(
        self,
        setup: Setup,
        equipment: Equipment,
        store: Store,
        *,
        description: str,
        input: type[BaseModel] | None,
        reviewers: Sequence[Model] | None,
        names_its_model: bool,
    ) -> None:
        self._setup = setup
        self._equipment = equipment
        self._store = store
        self._description = description
        self._input = input
        self._reviewers = reviewers
        self._names_its_model = names_its_model
        self._modules = launch.modules_running()
        self._target: str | None = None
        self._model_was_chosen = False  # on the command line
        if not equipment.servers:
            self._today()

    @property
    def name(self) -> str:
        return self._setup.name

    async def _run(self, opening: Json, listener: Listener | None) -> Run:
        setup, turn = self._today(), self._turn(opening)
        with self._begin(setup, turn.facts, opening | turn.body, turn.originals) as recorder:
            recorder.listener = listener
            await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    def _queue(self, opening: Json, key: str | None, queue: str) -> Run:
        """A run for a worker to begin. Its id follows from its `key`, so there is only one."""
        seed = key is not None and f"{self.name}\0{checked_name(key, 'key')}".encode()
        id = run_id(hashlib.sha256(seed).digest()) if seed else None
        known = bool(id and self._store.has(id))
        turn = Turn({}, {}, {}) if known else self._turn(opening)
        facts, body = turn.facts | {"status": "queued"}, opening | turn.body
        with self._begin(self._today(), facts, body, turn.originals, id) as recorder:
            try:
                if not known:
                    recorder.enqueue(queue)
                    return Run(recorder.state)
            except (Duplicate, RunHeld):
                if not self._store.has(recorder.state.id):  # else another was just quicker
                    raise
        first, again = self._store.state(recorder.state.id), recorder.state.start.body
        if not first.lost and any(first.start.body.get(k) != again.get(k) for k in _REQUEST):
            raise UsageError(f"The key {key!r} was used for another request, in run {first.id}.")
        return Run(first, self._setup.output, for_its_caller=True)

    def _turn(self, opening: Json) -> Turn:
        if conversation := opening.get("conversation"):
            return next_turn(self._store, conversation, opening.get("scope"))
        return Turn({}, {}, {})

    async def _fork(self, plan: forks.Fork, listener: Listener | None) -> Run:
        setup = forks.adapted(self._today(), plan.settings)
        parent = plan.parent
        with self._begin(
            setup, {"parent_id": parent.id}, plan.opening, parent.originals
        ) as recorder:
            recorder.listener = listener
            plan.seed(recorder)
            await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    async def _resume(self, name: str, accept_changes: bool, listener: Listener | None) -> Run:
        self._today()  # a broken policy is refused before the run is claimed
        with await resuming.reopen(self._store, self._store.root(name)) as recorder:
            if recorder.state.resumable:
                recorder.listener = listener
                await self._reopened(recorder, accept_changes).run()
        return await self._outcome(recorder.state)

    def _reopened(self, recorder: Recorder, accept_changes: bool, **facts: int) -> Loop:
        setup = forks.adapted(self._setup, recorder.state.fork)
        accepted = accept_changes or not recorder.state.steps
        resuming.prepare(recorder, setup, self._launch(), facts, accept_changes=accepted)
        return Loop(setup, recorder)

    def _reply(self, name: str, text: str | None, by: str) -> None:
        if text is not None:
            run = self._store.record(self._store.root(name))
            resuming.check_owner(run, self._setup)
            interventions.reply(self._store, resuming.question_of(run), text, by or login())

    def _as_tool(self, *, prompt: bool = False) -> Delegate:
        about = self._description or clip(self._setup.instructions, 400)
        return Delegate(about, self._input, self._under, self._as_child, prompt=prompt)

    def _under(self, parent: Setup | None) -> Setup:
        """A child hides whatever its parent does, and has its model unless it names one."""
        setup = self._today()
        if parent and parent.mask is not None:
            setup = dataclasses.replace(setup, mask={**(setup.mask or {}), **parent.mask})
        if parent and not self._names_its_model:
            setup = dataclasses.replace(setup, models=parent.models)
        return setup

    async def _as_child(self, parent: Parent, facts: Json, opening: Json) -> RunState:
        assert parent.recorder.store
        agent = self._in(parent.recorder.store)
        state, went_on = await work_for(parent, agent._under(parent.setup), facts, opening)
        if any(one.setup.webhook == self._setup.webhook for one in parent.line()):
            agent._setup = dataclasses.replace(agent._setup, webhook=None)  # it is told once
        return (await agent._outcome(state))._state if went_on else state

    def _begin(
        self, setup: Setup, facts: Json, opening: Json, originals: Json, id: str | None = None
    ) -> Recorder:
        facts, launched = {"agent": self.name, **setup.versions, **facts}, self._launch()
        if "status" in facts and not self._model_was_chosen:
            launched.pop("models", None)  # it is queued, and the worker's default applies
        body = opening | {"manifest": setup.manifest, "launch": launched}
        return Recorder.begin(self._store, facts, body, id, originals)

    async def _outcome(self, state: RunState) -> Run:
        if self._setup.webhook:
            await announce(self._setup.webhook, self._store, state)
        alone = "alone" in state.fork
        if self._reviewers is not None and state.status != "waiting" and not alone:
            from tellwhy.diagnosis.reflection.reflecting import reflect_at_the_end

            state = await reflect_at_the_end(self._store, state, self._reviewers)
        if self._setup.memory:
            from tellwhy.runtime.remembering import remember

            state = remember(self._store, state)
        return Run(state, None if alone else self._setup.output, for_its_caller=True)

    def _plan_fork(
        self,
        name: str,
        step: int,
        result: Any,
        call: int | str | None,
        instructions: str | None,
        run_writes: bool,
    ) -> forks.Fork:
        launch.stop_if_loading()
        record = self._store.record(name)
        self._setup_for(record)
        return forks.fork(record, step, result, call, instructions, run_writes=run_writes)

    def _setup_for(self, run: RunState) -> Setup:
        resuming.check_not_a_child(run)
        resuming.check_owner(run, self._setup)
        return self._equipment.offline(self._setup, run.manifest)

    def _opening(
        self,
        prompt: str,
        user: Mapping[str, Any] | None,
        conversation: str | None,
        scope: str | None,
    ) -> Json:
        launch.stop_if_loading()
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("The prompt is empty or not a text. Say what the agent should do.")
        opening = present(prompt=prompt, user=settings.mapping(user, "user"))
        if scope is None and (self._setup.memory or conversation is not None):
            scope = opening.get("user", {}).get("id")
        names = {"conversation": conversation, "scope": scope}
        return opening | {k: checked_name(name, k) for k, name in names.items() if name is not None}

    def _today(self) -> Setup:
        """With the policy as its file has it now."""
        self._setup = self._equipment.today(self._setup)
        return self._setup

    def _launch(self) -> Json:
        """A model that the agent's own code does not name has to be remembered."""
        self._target = self._target or launch.target_of(self, self._modules)
        models = None if self._names_its_model else [model.name for model in self._setup.models]
        return present(target=self._target, folder=str(Path.cwd()), models=models)

    def _launched(self, target: str | None, model: Models | None, db: Db | None) -> Self:
        """A copy that obeys the command line's options."""
        agent = self._in(Store(locate(db)) if db else self._store)
        agent._target = target
        if model:
            agent._setup = dataclasses.replace(agent._setup, models=resolve(model))
            agent._names_its_model, agent._model_was_chosen = False, True
        return agent

    def _in(self, store: Store) -> Self:
        """A copy that keeps its runs and its memories there."""
        agent = copy.copy(self)
        agent._store = store
        if (memory := self._setup.memory) and store.location != self._store.location:
            agent._setup = dataclasses.replace(self._setup, memory=memory._moved(store.location))
        return agent
