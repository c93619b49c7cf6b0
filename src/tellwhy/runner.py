"""What an `Agent` does behind its public face: begin, queue, resume and fork runs."""

import copy
import dataclasses
import hashlib
import logging
import os
import weakref
from collections.abc import Coroutine, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from tellwhy import agent_locator
from tellwhy.diagnosis.reflect import reflect_at_the_end
from tellwhy.diagnosis.write_causes import WriteTester
from tellwhy.errors import RunHeld, UsageError
from tellwhy.events.approvers import Signer
from tellwhy.events.event import run_id, without_empty
from tellwhy.events.kinds import RunStarted
from tellwhy.events.messages import Attachment
from tellwhy.events.model_protocol import Model
from tellwhy.events.pending import is_for_the_user
from tellwhy.events.state import RunState
from tellwhy.gate import approvals
from tellwhy.gate.approvals import login
from tellwhy.gate.conversation import Conversation
from tellwhy.gate.recorder import Listener, Recorder, new_run_id
from tellwhy.gate.webhook import announce
from tellwhy.models.names import Models, resolve
from tellwhy.policy.policy import Policy
from tellwhy.replay import forks
from tellwhy.run import Run
from tellwhy.runtime import agent_options, resume
from tellwhy.runtime.config import AgentConfig
from tellwhy.runtime.conversations import Turn, given_history, next_turn
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.run_subagent import run_subagent
from tellwhy.runtime.subagents import AgentTool, Parent
from tellwhy.runtime.toolset import Toolset
from tellwhy.storage.db.connection import Duplicate
from tellwhy.storage.db.location import Db, locate
from tellwhy.storage.records import Records
from tellwhy.storage.run_search import user_key
from tellwhy.storage.store import Store
from tellwhy.text.display import checked_name, clip
from tellwhy.text.json_text import Json, plain, plain_mapping
from tellwhy.text.placeholders import unmasked
from tellwhy.threads import BackgroundTask, in_thread, off_loop, paced
from tellwhy.tools.context import Context, first_given
from tellwhy.tools.file import File, attachment_of

T = TypeVar("T")
Files = Iterable[File | str | os.PathLike[str]]


class Runner:
    def __init__(
        self,
        agent: object,
        config: AgentConfig,
        toolset: Toolset,
        *,
        db: Db | None,
        description: str,
        input: type[BaseModel] | None,
        reviewers: list[Model] | None,
        names_its_model: bool,
    ) -> None:
        self.config = config
        self.store = Store(config.memory._table.location if config.memory else locate(db))
        self._agent = weakref.ref(agent)  # so that its journal is closed once it is let go
        self._toolset = toolset
        self._description = description
        self._input = input
        self._reviewers = reviewers
        self._names_its_model = names_its_model
        self._modules = agent_locator.modules_running()
        self._warned: set[str] = set()  # of policies, by version
        self.target: str | None = None
        self._model_was_chosen = False  # on the command line
        self._tests_were_chosen = False  # likewise
        if not self._toolset.servers:
            self.today()

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def tool_names(self) -> list[str]:
        return self._toolset.names

    @property
    def policy_functions(self) -> Mapping[str, Any]:
        return self._toolset.functions

    @staticmethod
    def finish(work: Coroutine[Any, Any, T]) -> T:
        return BackgroundTask(work).result()

    async def run(self, opening: Json, listener: Listener | None, deps: Any = None) -> Run:
        await paced()
        id = new_run_id()
        config = await self._instructed(await self.atoday(), id, opening, deps)

        def begin() -> Recorder:
            turn = self._turn(config, opening, id)
            own = {} if deps is None else {"own_deps": True}
            return self._begin(config, turn._replace(facts=turn.facts | own), id)

        reads_journal = "conversation" in opening or config.mask is not None
        async with await off_loop(begin) if reads_journal else begin() as recorder:
            recorder.listener, recorder.deps = listener, deps
            await Loop(config, recorder).run()
        return await self.outcome(recorder.state, deps)

    def queue(self, opening: Json, key: str | None, queue: str) -> Run:
        """Queue a run for a worker. Its id follows from its `key`, so there is only one."""
        id, config = new_run_id(), self.today()
        if key is not None:
            id = run_id(
                hashlib.sha256(f"{self.name}\0{checked_name(key, 'key')}".encode()).digest()
            )
        known = key is not None and self.store.has(id)
        turn = Turn({}, opening) if known else self._turn(config, opening, id)
        queued = turn._replace(facts=turn.facts | {"status": "queued"})
        with self._begin(config, queued, id) as recorder:
            try:
                if not known:
                    recorder.commit_to_queue(queue)
                    return Run(recorder.state)
            except (Duplicate, RunHeld):
                if not self.store.has(recorder.state.id):  # else another was just quicker
                    raise
        first = self.store.load(recorder.state.id)
        is_kept = first.start.manifest  # else its request was erased or pruned
        if is_kept and _request(first.start) != _request(recorder.state.start):
            raise UsageError(f"The key {key!r} was used for another request, in run {first.id}.")
        return Run(first, self.config.output, for_its_caller=True)

    def _turn(self, config: AgentConfig, opening: Json, id: str) -> Turn:
        if "history" in opening:
            given = given_history(opening["history"], id)
            opening = {key: one for key, one in opening.items() if key != "history"} | given
        if ("conversation" in opening or "history" in opening) and config.policy:
            self._warn_if_it_sees_one_turn(config.policy)
        return next_turn(self.store, config, opening)

    def _warn_if_it_sees_one_turn(self, policy: Policy) -> None:
        if policy.one_turn_warning and policy.version not in self._warned:
            self._warned.add(policy.version)
            logging.getLogger("tellwhy").warning("%s: %s", self.name, policy.one_turn_warning)

    async def _instructed(
        self, config: AgentConfig, id: str, opening: Json, deps: Any
    ) -> AgentConfig:
        if not config.instructions_function:
            return config
        context = Context(
            user=copy.deepcopy(opening.get("user", {})),
            deps=first_given(deps, config.deps),
            run_id=id,
            conversation=opening.get("conversation"),
        )
        return await config.instructed_for(context)

    async def fork(self, plan: forks.Fork, listener: Listener | None) -> Run:
        parent, id, config = plan.parent, new_run_id(), await self.atoday()
        if "instructions" in plan.settings:
            config = dataclasses.replace(config, instructions=plan.settings["instructions"])
        else:
            config = await self._instructed(config, id, parent.unmasked(plan.opening), None)

        def begin() -> Recorder:
            records = Records(self.store)
            records.add_kept_by(parent.annotations)
            after = records.before([parent.start])
            earlier = Conversation.load(records, after, config.mask_settings) if after else None
            facts = without_empty(parent_id=parent.id, after=parent.start.after)
            return self._begin(config, Turn(facts, plan.opening, earlier), id, parent.originals)

        async with await off_loop(begin) as recorder:
            recorder.listener = listener
            plan.seed(recorder)
            await Loop(config, recorder).run()
        return await self.outcome(recorder.state)

    async def resume(
        self, name: str, accept_changes: bool, listener: Listener | None, deps: Any = None
    ) -> Run:
        await self.atoday()  # a broken policy is refused before the run is claimed
        root = await off_loop(lambda: self.store.root(name))
        async with await Recorder.areopen(self.store, root) as recorder:
            if recorder.state.resumable:
                recorder.listener, recorder.deps = listener, deps
                await (await self.reopened(recorder, accept_changes)).run()
        return await self.outcome(recorder.state, deps)

    async def reopened(self, recorder: Recorder, accept_changes: bool, **facts: int) -> Loop:
        state = recorder.state
        if state.launch.get("test_causes") and not self._tests_were_chosen:
            return await self.testing_causes().reopened(recorder, accept_changes, **facts)
        if state.steps or not self.config.instructions_function:
            config = self.config.instructed_as(state)
        else:  # it was queued
            opening = state.unmasked(state.start.body)
            config = await self._instructed(self.config, state.id, opening, recorder.deps)
        accepted = accept_changes or not recorder.state.steps
        launched = self.launching()
        await off_loop(
            lambda: resume.prepare(recorder, config, launched, facts, accept_changes=accepted)
        )
        return Loop(config, recorder)

    def reply(self, name: str, text: str | None, by: str) -> None:
        agent_locator.stop_if_loading()
        if text is not None:
            run = self.store.load_complete(self.store.root(name))
            resume.check_owner(run, self.config)
            question = resume.question_of(run)
            if not by and is_for_the_user(question):
                by = str(run.start.user.get("id", "the user"))
            approvals.reply(self.store, question.id, text, Signer(by or login()))

    def as_tool(self, *, prompt: bool = False) -> AgentTool:
        about = self._description or clip(self.config.instructions, 400)
        return AgentTool(about, self._input, self._under, self._as_child, prompt=prompt)

    def _under(self, parent: AgentConfig | None) -> AgentConfig:
        """Configure a child: it masks and tests like its parent, and by default has its model."""
        config = self.today()
        if parent and parent.mask is not None:
            config = dataclasses.replace(config, mask={**(config.mask or {}), **parent.mask})
        if parent and not self._names_its_model:
            config = dataclasses.replace(config, models=parent.models)
        if parent and parent.cause_tester and not config.cause_tester:
            config = dataclasses.replace(config, cause_tester=parent.cause_tester)
        return config

    async def _as_child(self, parent: Parent, facts: Json, opening: Json) -> RunState:
        assert parent.recorder.store
        runner = self._in(parent.recorder.store)
        state, went_on = await run_subagent(
            parent, await in_thread(partial(runner._under, parent.config)), facts, opening
        )
        if any(one.config.webhook == self.config.webhook for one in parent.line()):
            runner.config = dataclasses.replace(runner.config, webhook=None)  # it is told once
        return (await runner.outcome(state))._state if went_on else state

    def _begin(
        self, config: AgentConfig, turn: Turn, id: str, originals: Json | None = None
    ) -> Recorder:
        facts, launched = {"agent": self.name, **config.versions, **turn.facts}, self.launching()
        if "status" in facts and not self._model_was_chosen:
            launched.pop("models", None)  # it is queued, and the worker's default applies
        body: Json = turn.body | {"manifest": config.manifest, "launch": launched}
        user = unmasked(body.get("user", {}), originals or {})
        body |= without_empty(user_key=user_key(self.store, user, masked=config.mask is not None))
        # A fork's are those that its parent recorded.
        files = [
            one if isinstance(one, Attachment) else Attachment(**one)
            for one in body.get("files", ())
        ]
        body |= without_empty(files=[file.recorded() for file in files])
        recorder = Recorder.begin(
            self.store, RunStarted.of(facts, body), id, originals, turn.earlier
        )
        recorder.keep(files)
        return recorder

    async def outcome(self, state: RunState, deps: Any = None) -> Run:
        if self.config.webhook and not state.is_trial:
            await announce(self.config.webhook, self.store, state)
        alone = "alone" in state.fork
        if self._reviewers is not None and state.status != "waiting" and not alone:
            state = await reflect_at_the_end(self.store, state, self._reviewers)
        if self.config.memory:
            from tellwhy.runtime.save_memories import remember

            start = state.unmasked(state.start.body)
            context = Context(
                user=start.get("user", {}),
                deps=first_given(deps, self.config.deps),
                run_id=state.id,
                conversation=start.get("conversation"),
            )
            state = await remember(self.store, state, self.config, context)
        return Run(state, None if alone else self.config.output, for_its_caller=True)

    def plan_fork(
        self,
        name: str,
        step: int,
        result: Any,
        call: int | str | None,
        instructions: str | None,
        run_writes: bool,
    ) -> forks.Fork:
        agent_locator.stop_if_loading()
        record = self.store.load_complete(name)
        self.config_for(record)
        return forks.fork(record, step, result, call, instructions, run_writes=run_writes)

    def plan_rerun(self, name: str, step: int, call: int | str | None, writes: bool) -> forks.Fork:
        agent_locator.stop_if_loading()
        record = self.store.load_complete(name)
        return forks.alone(record, step, call, self.config_for(record), run_write=writes)

    def config_for(self, run: RunState) -> AgentConfig:
        resume.check_not_a_child(run)
        resume.check_owner(run, self.config)
        return self._toolset.offline(self.config, run)

    def opening(
        self,
        prompt: str,
        user: Mapping[str, Any] | None,
        conversation: str | None,
        scope: str | None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
    ) -> Json:
        agent_locator.stop_if_loading()
        prompt = agent_options.prompt(prompt)
        opening = without_empty(
            prompt=prompt, user=plain_mapping(user, "user"), files=self._attached(files)
        )
        if history is not None:
            if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
                raise UsageError("history is a list of messages, each with a role and content.")
            opening |= without_empty(history=plain([*history], "history"))
        if scope is None and (self.config.memory or conversation is not None):
            scope = opening.get("user", {}).get("id")
        names = {"conversation": conversation, "scope": scope}
        return opening | {k: checked_name(name, k) for k, name in names.items() if name is not None}

    def _attached(self, files: Files) -> list[Attachment]:
        if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable):
            raise UsageError("files is a list, even of one: files=[...].")
        found = [attachment_of(one if isinstance(one, File) else File(one)) for one in files]
        model = self.config.models[0]
        for file in found:
            if self.config.plan:
                raise UsageError("A workflow takes no files. Give it a tool that reads them.")
            if file.media_type not in getattr(model, "media_types", ()):
                what = "images" if file.is_image else "PDFs"
                raise UsageError(f"{model.name} cannot read {what}, such as {file.name or 'this'}.")
        return found

    async def atoday(self) -> AgentConfig:
        """`today`, without holding up the event loop while an MCP server lists its tools."""
        return await in_thread(self.today) if self._toolset.servers else self.today()

    def today(self) -> AgentConfig:
        """Return the configuration, with the policy as its file has it now."""
        self.config = self._toolset.today(self.config)
        return self.config

    def launching(self) -> Json:
        """Say how to load this agent again, with any model that its own code does not name."""
        self.target = self.target or agent_locator.target_of(self._agent() or self, self._modules)
        models = None if self._names_its_model else [model.name for model in self.config.models]
        chosen = without_empty(models=models, test_causes=self._tests_were_chosen or None)
        return without_empty(target=self.target, folder=str(Path.cwd())) | chosen

    def launched(self, target: str | None, model: Models | None, db: Db | None) -> Self:
        """Return a copy that obeys the command line's options."""
        runner = self._in(Store(locate(db)) if db else self.store)
        runner.target = target
        if model:
            runner.config = dataclasses.replace(runner.config, models=resolve(model))
            runner._names_its_model, runner._model_was_chosen = False, True
        return runner

    def testing_causes(self) -> Self:
        """Return a copy that tests the cause of each write, also once such a run is resumed."""
        runner, tester = copy.copy(self), self.config.cause_tester or WriteTester()
        runner.config = dataclasses.replace(self.config, cause_tester=tester)
        runner._tests_were_chosen = True
        return runner

    def _in(self, store: Store) -> Self:
        """Return a copy that keeps its runs and its memories there."""
        runner = copy.copy(self)
        runner.store = store
        if (memory := self.config.memory) and store.location != self.store.location:
            runner.config = dataclasses.replace(self.config, memory=memory._moved(store.location))
        return runner


def _request(start: RunStarted) -> tuple[object, ...]:
    return start.prompt, start.user, start.conversation, start.files
