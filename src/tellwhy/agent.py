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
from tellwhy.core.wording import checked_name, clip
from tellwhy.db.sqlite import locate
from tellwhy.journal.store import Store
from tellwhy.models.naming import Models, resolve
from tellwhy.replay import forks
from tellwhy.run import Run, Stream
from tellwhy.runtime import interventions, launch, resuming, settings
from tellwhy.runtime.announcing import Webhook, announce
from tellwhy.runtime.background import Job
from tellwhy.runtime.children import work_for
from tellwhy.runtime.conversations import Turn, next_turn
from tellwhy.runtime.equipment import Equipment
from tellwhy.runtime.interventions import login
from tellwhy.runtime.limits import Limits
from tellwhy.runtime.loop import Loop
from tellwhy.runtime.recorder import Listener, Recorder
from tellwhy.runtime.setup import Setup
from tellwhy.runtime.team import Delegate, Parent
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory
    from tellwhy.tools.mcp import MCP


class Agent:
    """An agent whose every step is checked, recorded and can be explained.

    Args:
        name: Names its runs in the journal.
        description: What another agent is told of it, where it is one of that one's tools.
        instructions: What it is for and how it should work.
        model: A name such as "openai:gpt-5" or a model object, or a list of them in which each
            stands in for the one before. Default: `TELLWHY_MODEL`, else "local".
        tools: Typed functions, sync or async, `Tool` objects, `MCP` servers and other agents.
        db: The journal's file. Default: `TELLWHY_DB`, else tellwhy.db.
        explain: How much each decision says about itself.
        input: A pydantic model: the arguments that it takes as a tool. Default: a `task`.
        output: A pydantic model. The answer is then an instance of it.
        policy: A policy file, read again for each run and resume. With none, all is allowed.
        attributes: What a policy can know about this agent, as in `agent.team`.
        min_confidence: A call decided below it, or with no confidence, waits for a person.
        approval_expiry: How long a person has to answer, and how long their approval holds.
        notify: A webhook that is told when a run waits. Default: `TELLWHY_NOTIFY`.
        guard: Send a false claim of success back for correction, once, before the user sees it.
        mask: Replace personal data before the model and the journal see it: True, or patterns of
            your own to replace as well.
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
        description: str = "",
        instructions: str = "",
        model: Models | None = None,
        tools: Iterable["Tool | Callable[..., Any] | MCP | Agent"] = (),
        db: str | os.PathLike[str] | None = None,
        explain: Detail = "brief",
        input: type[BaseModel] | None = None,
        output: type[BaseModel] | None = None,
        policy: str | os.PathLike[str] | None = None,
        attributes: Mapping[str, Any] | None = None,
        min_confidence: float | None = None,
        approval_expiry: timedelta = timedelta(days=7),
        notify: str | None = None,
        guard: bool = False,
        mask: bool | settings.Patterns = False,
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
        self._equipment, models = Equipment(tools, policy), resolve(model)
        notify = notify or os.environ.get("TELLWHY_NOTIFY")
        self._setup = Setup(
            name=settings.name(name),
            attributes=settings.mapping(attributes, "attributes") | {"name": name},
            instructions=settings.text(instructions, "instructions"),
            models=models,
            limits=Limits(max_steps, max_tokens, max_cost, max_seconds),
            explain=settings.explain(explain),
            output=settings.shape(output, "output"),
            min_confidence=settings.min_confidence(min_confidence),
            approval_expiry=settings.approval_expiry(approval_expiry),
            mask=settings.mask(mask),
            guard=bool(guard),
            voters=settings.voters(votes, models),
            context_budget=settings.context_budget(context_budget),
            summarisers=settings.helpers(summarise, models) or [],
            memory=settings.memory(memory, db),
            webhook=Webhook.at(notify) if notify else None,
        )
        self._store = Store(self._setup.memory._table.path if self._setup.memory else locate(db))
        self._description = settings.text(description, "description")
        self._input = settings.shape(input, "input")
        self._reviewers = settings.helpers(reflect, [])
        self._names_its_model = model is not None
        self._modules = launch.modules_running()
        self._target: str | None = None
        if not self._equipment.servers:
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

    def resume(self, run_id: str, *, reply: str | None = None, accept_changes: bool = False) -> Run:
        """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

        Raises `RunHeld` if another process is working on it. A tool that has changed since the
        model chose to call it is refused without `accept_changes`. `reply` answers a workflow's
        question first.
        """
        launch.stop_if_loading()
        self._reply(run_id, reply, "")
        return Job(self._resume(run_id, accept_changes, None)).result()

    async def aresume(
        self, run_id: str, *, reply: str | None = None, accept_changes: bool = False
    ) -> Run:
        """`resume`, on the caller's event loop."""
        launch.stop_if_loading()
        self._reply(run_id, reply, "")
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

        record = self._store.record(self._store.root(run_id))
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
        return f"Agent(name={self.name!r}, tools={self._equipment.names})"

    async def _run(self, opening: Json, listener: Listener | None) -> Run:
        setup, turn = self._today(), Turn({}, {}, {})
        if conversation := opening.get("conversation"):
            turn = next_turn(self._store, conversation, opening.get("scope"))
        with self._begin(setup, turn.facts, opening | turn.body, turn.originals) as recorder:
            recorder.listener = listener
            await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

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

    async def _resume(self, run_id: str, accept_changes: bool, listener: Listener | None) -> Run:
        today = self._today()
        with await resuming.reopen(self._store, self._store.root(run_id)) as recorder:
            if recorder.state.resumable:
                setup = forks.adapted(today, recorder.state.fork)
                resuming.prepare(recorder, setup, self._launch(), accept_changes=accept_changes)
                recorder.listener = listener
                await Loop(setup, recorder).run()
        return await self._outcome(recorder.state)

    def _reply(self, run_id: str, text: str | None, by: str) -> None:
        if text is not None:
            run = self._store.record(self._store.root(run_id))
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

    def _begin(self, setup: Setup, facts: Json, opening: Json, originals: Json) -> Recorder:
        facts = {"agent": self.name, **setup.versions, **facts}
        body = opening | {"manifest": setup.manifest, "launch": self._launch()}
        return Recorder.begin(self._store, facts, body, None, originals)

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

    def _launched(self, target: str | None, model: Models | None, db: str | Path | None) -> "Agent":
        """A copy that obeys the command line's options."""
        agent = self._in(Store(locate(db)) if db else self._store)
        agent._target = target
        if model:
            agent._setup = dataclasses.replace(agent._setup, models=resolve(model))
            agent._names_its_model = False
        return agent

    def _in(self, store: Store) -> "Agent":
        """A copy that keeps its runs and its memories there."""
        agent = copy.copy(self)
        agent._store = store
        if (memory := self._setup.memory) and store.path != self._store.path:
            agent._setup = dataclasses.replace(self._setup, memory=memory._moved(store.path))
        return agent
