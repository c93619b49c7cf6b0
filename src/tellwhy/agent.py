"""`Agent`: instructions, a model, tools and a policy, wired to the loop and the journal."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from tellwhy import fleet
from tellwhy.core.explanation import Detail
from tellwhy.core.jsontext import Json
from tellwhy.db.location import Db, locate
from tellwhy.journal.store import Store
from tellwhy.models.naming import Models, resolve
from tellwhy.replay import forks
from tellwhy.run import Run, Stream
from tellwhy.runner import Runner
from tellwhy.runtime import launch, settings
from tellwhy.runtime.announcing import Webhook
from tellwhy.runtime.background import Job
from tellwhy.runtime.equipment import Equipment
from tellwhy.runtime.limits import Limits
from tellwhy.runtime.setup import Setup
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory
    from tellwhy.tools.mcp import MCP


class Agent(Runner):
    """An agent whose every step is checked, recorded and can be explained.

    Args:
        name: Names its runs in the journal.
        description: What another agent is told of it, where it is one of that one's tools.
        instructions: What it is for and how it should work.
        model: A name such as "openai:gpt-5" or a model object, or a list of them in which each
            stands in for the one before. Default: `TELLWHY_MODEL`, else "local".
        tools: Typed functions, sync or async, `Tool` objects, `MCP` servers and other agents.
        db: The journal's file, or a postgresql:// URL. Default: `TELLWHY_DB`, else tellwhy.db.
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
        db: Db | None = None,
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
        equipment, models = Equipment(tools, policy), resolve(model)
        notify = notify or os.environ.get("TELLWHY_NOTIFY")
        setup = Setup(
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
        super().__init__(
            setup,
            equipment,
            Store(setup.memory._table.location if setup.memory else locate(db)),
            description=settings.text(description, "description"),
            input=settings.shape(input, "input"),
            reviewers=settings.helpers(reflect, []),
            names_its_model=model is not None,
        )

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

    def submit(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        temporal: str | None = None,
    ) -> Run:
        """Queue a run for `tellwhy worker`, and return at once. One `key` makes one run.

        `temporal` is HOST:PORT. Default: as in Temporal's own client settings.
        """
        return Job(
            self.asubmit(
                prompt,
                user=user,
                conversation=conversation,
                scope=scope,
                key=key,
                temporal=temporal,
            )
        ).result()

    async def asubmit(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        key: str | None = None,
        temporal: str | None = None,
    ) -> Run:
        """`submit`, on the caller's event loop."""
        fleet.check_installed()
        from tellwhy.fleet.queueing import submit

        return await submit(self, self._opening(prompt, user, conversation, scope), key, temporal)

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
