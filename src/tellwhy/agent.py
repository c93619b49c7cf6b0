"""`Agent`: instructions, a model, tools and a policy, wired to the loop and the journal."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from tellwhy.core.errors import UsageError
from tellwhy.core.events import present
from tellwhy.core.explanation import Detail
from tellwhy.core.jsontext import Json
from tellwhy.core.state import RunState
from tellwhy.core.wording import checked_name
from tellwhy.db.sqlite import locate
from tellwhy.journal.store import Store
from tellwhy.models.naming import Models, resolve
from tellwhy.replay import forks
from tellwhy.run import Run, Stream
from tellwhy.runtime import launch, resuming, settings
from tellwhy.runtime.announcing import Webhook, announce
from tellwhy.runtime.background import Job
from tellwhy.runtime.conversations import next_turn
from tellwhy.runtime.limits import Limits
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recorder import Listener, Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory


class Agent:
    """An agent whose every step is checked, recorded and can be explained.

    Args:
        name: Names its runs in the journal.
        instructions: What it is for and how it should work.
        model: A name such as "openai:gpt-5" or a model object, or a list of them in which each
            stands in for the one before. Default: `TELLWHY_MODEL`, else "local".
        tools: Typed functions, sync or async, and `Tool` objects.
        db: The journal's file. Default: `TELLWHY_DB`, else tellwhy.db.
        explain: How much each decision says about itself.
        output: A pydantic model. The answer is then an instance of it.
        policy: A policy file, read again for each run and resume. With none, all is allowed.
        attributes: What a policy can know about this agent, as in `agent.team`.
        min_confidence: A call decided below it, or with no confidence, waits for a person.
        approval_expiry: How long a person has to answer, and how long their approval holds.
        notify: A webhook that is told when a run waits. Default: `TELLWHY_NOTIFY`.
        guard: Send a false claim of success back for correction, once, before the user sees it.
        memory: Recall long-term memories, and keep what matters of each run: True, or a `Memory`.
        context_budget: About how many tokens of messages a request may hold. Default: most of
            the model's context, if its size is known.
        summarise: Summarise what the budget cuts: True, or a model of its own for that.
        reflect: Record a report on each run that ends: True, or a model that adds its review.
        votes: How many samples decide each step, or other models that vote beside `model`.
        max_steps: The most model decisions in a run, its answer included.
        max_tokens: The most input and output tokens in a whole run.
        max_cost: The most US dollars in a run.
        max_seconds: The longest that a run works. Waiting for a person does not count.
    """

    def __init__(
        self,
        *,
        name: str = "agent",
        instructions: str = "",
        model: Models | None = None,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        db: str | os.PathLike[str] | None = None,
        explain: Detail = "brief",
        output: type[BaseModel] | None = None,
        policy: str | os.PathLike[str] | None = None,
        attributes: Mapping[str, Any] | None = None,
        min_confidence: float | None = None,
        approval_expiry: timedelta = timedelta(days=7),
        notify: str | None = None,
        guard: bool = False,
        memory: "bool | Memory" = False,
        context_budget: int | None = None,
        summarise: bool | Models = False,
        reflect: bool | Models = False,
        votes: int | Models = 1,
        max_steps: int = 20,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_seconds: float | None = None,
    ) -> None:
        offered, models = settings.tools(tools), resolve(model)
        self._setup = Setup(
            name=settings.name(name),
            attributes=settings.mapping(attributes, "attributes") | {"name": name},
            instructions=settings.instructions(instructions),
            models=models,
            tools=offered,
            all_tools=settings.with_fallbacks(offered),
            limits=Limits(max_steps, max_tokens, max_cost, max_seconds),
            explain=settings.explain(explain),
            output=settings.output(output),
            min_confidence=settings.min_confidence(min_confidence),
            approval_expiry=settings.approval_expiry(approval_expiry),
            guard=bool(guard),
            voters=settings.voters(votes, models),
            context_budget=settings.context_budget(context_budget),
            summarisers=settings.helpers(summarise, models) or [],
            memory=settings.memory(memory, db),
        )
        self._store = Store(self._setup.memory._table.path if self._setup.memory else locate(db))
        notify = notify or os.environ.get("TELLWHY_NOTIFY")
        self._webhook = Webhook.at(notify) if notify else None
        self._policy = None if policy is None else settings.policy_file(policy, self._setup)
        self._reviewers = settings.helpers(reflect, [])
        self._names_its_model = model is not None
        self._modules = launch.modules_running()
        self._target: str | None = None
        self._today()

    @property
    def name(self) -> str:
        return self._setup.name

    def run(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
    ) -> Run:
        """Run until it ends or waits, and return either way.

        `user` says for whom. Runs of one `conversation` go on from each other. `scope` says whose
        memories it has; by default, those of `user["id"]`.
        """
        return Job(self._run(self._opening(prompt, user, conversation, scope), None)).result()

    async def arun(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
    ) -> Run:
        """`run`, on the caller's event loop."""
        return await self._run(self._opening(prompt, user, conversation, scope), None)

    def stream(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
    ) -> Stream:
        """`run`, as events and pieces of text while they happen. Use `for` or `async for`."""
        opening = self._opening(prompt, user, conversation, scope)
        return Stream(lambda listener: self._run(opening, listener))

    def resume(self, run_id: str, *, accept_changes: bool = False) -> Run:
        """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

        Raises `RunHeld` if another process is working on it. A tool that has changed since the
        model chose to call it is refused without `accept_changes`.
        """
        launch.stop_if_loading()
        return Job(self._resume(run_id, accept_changes, None)).result()

    async def aresume(self, run_id: str, *, accept_changes: bool = False) -> Run:
        """`resume`, on the caller's event loop."""
        launch.stop_if_loading()
        return await self._resume(run_id, accept_changes, None)

    def cause(self, run_id: str, step: int, *, budget: int = 60) -> Json:
        """Test what in its context decided a step, in at most `budget` requests. No tool runs."""
        from tellwhy.diagnosis.cause.inquiry import Inquiry, decider

        record = self._store.record(run_id)
        inquiry = Inquiry(record, step, decider(record, step, self._setup.all_models), budget)
        return Job(inquiry.carry_out(self._store)).result()

    def replay(self, run_id: str, *, ignore_prompt: bool = False) -> Json | None:
        """The first difference between a run and this agent in its place. It is all offline."""
        from tellwhy.replay.playback import Playback

        record = self._store.record(run_id)
        playback = Playback(record, self._setup_for(record), ignore_prompt=ignore_prompt)
        return Job(playback.play()).result()

    def fork(
        self,
        run_id: str,
        step: int,
        *,
        result: Any = forks.UNCHANGED,
        call: int | str | None = None,
        instructions: str | None = None,
        model: Models | None = None,
        run_writes: bool = False,
    ) -> Run:
        """A new run that decides `step` anew, or with a `result` keeps its call and goes on.

        Writes are stubbed unless `run_writes`, and no approval carries over.
        """
        plan = self._plan_fork(run_id, step, result, call, instructions, run_writes)
        agent = self._launched(self._launch().get("target"), model, None)
        return Job(agent._fork(plan, None)).result()

    def rerun(
        self, run_id: str, step: int, *, call: int | str | None = None, run_writes: bool = False
    ) -> Run:
        """Make one recorded call again under today's policy. Its result is the new run's answer."""
        launch.stop_if_loading()
        record = self._store.record(run_id)
        plan = forks.alone(record, step, call, self._setup_for(record), run_write=run_writes)
        return Job(self._fork(plan, None)).result()

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, tools={list(self._setup.tools)})"

    async def _run(self, opening: Json, listener: Listener | None) -> Run:
        setup, opening, facts = self._today(), dict(opening), Json()
        if conversation := opening.pop("conversation", None):
            facts, carried = next_turn(self._store, conversation, opening.get("scope"))
            opening |= carried
        with self._begin(setup, facts, opening, listener) as recorder:
            await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    async def _fork(self, plan: forks.Fork, listener: Listener | None) -> Run:
        setup = forks.adapted(self._today(), plan.settings)
        with self._begin(setup, {"parent_id": plan.parent.id}, plan.opening, listener) as recorder:
            plan.seed(recorder)
            await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    async def _resume(self, run_id: str, accept_changes: bool, listener: Listener | None) -> Run:
        today = self._today()
        with await resuming.reopen(self._store, self._store.find(run_id)) as recorder:
            if recorder.state.resumable:
                setup = forks.adapted(today, recorder.state.fork)
                resuming.prepare(recorder, setup, self._launch(), accept_changes=accept_changes)
                recorder.listener = listener
                await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    def _begin(
        self, setup: Setup, facts: Json, opening: Json, listener: Listener | None
    ) -> Recorder:
        body = opening | {"manifest": setup.manifest, "launch": self._launch()}
        recorder = Recorder.begin(
            self._store, {"agent": self.name, **setup.versions, **facts}, body
        )
        recorder.listener = listener
        return recorder

    async def _outcome(self, state: RunState) -> Run:
        if self._webhook:
            await announce(self._webhook, self._store, state)
        alone = "alone" in state.fork
        if self._reviewers is not None and state.status != "waiting" and not alone:
            from tellwhy.diagnosis.reflection.reflecting import reflect_at_the_end

            state = await reflect_at_the_end(self._store, state, self._reviewers)
        if self._setup.memory:
            from tellwhy.runtime.remembering import remember

            state = remember(self._store, state)
        return Run(state, None if alone else self._setup.output)

    def _plan_fork(
        self,
        run_id: str,
        step: int,
        result: Any,
        call: int | str | None,
        instructions: str | None,
        run_writes: bool,
    ) -> forks.Fork:
        launch.stop_if_loading()
        record = self._store.record(run_id)
        self._setup_for(record)
        return forks.fork(record, step, result, call, instructions, run_writes=run_writes)

    def _setup_for(self, run: RunState) -> Setup:
        resuming.check_owner(run, self._setup)
        return self._today()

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
        if self._policy and (policy := self._policy()) is not self._setup.policy:
            self._setup = dataclasses.replace(self._setup, policy=policy)
        return self._setup

    def _launch(self) -> Json:
        """A model that the agent's own code does not name has to be remembered."""
        self._target = self._target or launch.target_of(self, self._modules)
        models = None if self._names_its_model else [model.name for model in self._setup.models]
        return present(target=self._target, folder=str(Path.cwd()), models=models)

    def _launched(self, target: str | None, model: Models | None, db: str | Path | None) -> "Agent":
        """A copy that obeys the command line's options."""
        agent = copy.copy(self)
        agent._target = target
        if model:
            agent._setup = dataclasses.replace(self._setup, models=resolve(model))
            agent._names_its_model = False
        if db:
            agent._store = Store(locate(db))
            if memory := self._setup.memory:
                agent._setup = dataclasses.replace(agent._setup, memory=memory._moved(locate(db)))
        return agent
