"""`Agent`: instructions (a system prompt), a model, tools and a policy."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from tellwhy import fleet
from tellwhy.diagnosis.cause import CauseTest, decider
from tellwhy.diagnosis.write_causes import write_tester
from tellwhy.evaluation.evaluate import CONCURRENCY, TRIALS, evaluate
from tellwhy.evaluation.scenarios import read_scenarios
from tellwhy.events.explanation import Detail
from tellwhy.findings.custom_checks import CustomChecks
from tellwhy.findings.repetition import MAX_REPEATS
from tellwhy.gate.conversation import with_earlier_turns
from tellwhy.gate.recorder import Listener
from tellwhy.models.names import Models, resolve
from tellwhy.policy.functions import PolicyFunctions
from tellwhy.policy.loader import PolicyGiven
from tellwhy.replay.offline_replay import Replay
from tellwhy.run import Run, Stream
from tellwhy.runner import Files, Runner
from tellwhy.runtime import agent_options as checked
from tellwhy.runtime.agent_options import Patterns
from tellwhy.runtime.config import (
    RECALL_COUNT,
    STANDING_TOKENS,
    AgentConfig,
    Limits,
    RecallSettings,
)
from tellwhy.runtime.toolset import Toolset
from tellwhy.storage.db.location import Db
from tellwhy.storage.records import Records
from tellwhy.text.json_text import Json, plain_mapping
from tellwhy.threads import off_loop
from tellwhy.tools.context import Context
from tellwhy.tools.mcp import MCP
from tellwhy.tools.tool import Tool

if TYPE_CHECKING:  # it loads numpy
    from tellwhy.memory.memory import Memory


class Agent:
    """An agent whose every step is checked, recorded and can be explained.

    Args:
        name: Names its runs in the journal.
        description: What another agent is told of it, where it is one of that one's tools.
        instructions: What it is for and how it should work, or a function of a run's `Context`
            that says so.
        model: A name such as "openai:gpt-6.1-terra" or a model object, or a list of them in which
            each stands in for the one before. Default: `TELLWHY_MODEL`, else "local".
        tools: Typed functions, sync or async, `Tool` objects, `MCP` servers and other agents.
        tool_filter: Names the tools to offer, or globs of them. It is asked before each step.
        db: The journal's file, or a postgresql:// URL. Default: `TELLWHY_DB`, else tellwhy.db.
        explain: How much each decision says about itself.
        input: A pydantic model: the arguments that it takes as a tool. Default: a `task`.
        output: A pydantic model. The answer is then an instance of it.
        policy: A policy file, read again for each run and resume, or its text or data. With none,
            all is allowed.
        policy_functions: The application's own functions, which its conditions may call.
        attributes: What a policy can know about this agent, as in `agent.team`.
        min_confidence: A call decided below it, or with no confidence, waits for a person.
        when_unsure: Who that is: "ask" an operator, or have the user "confirm" the call.
        ask_user: Give it a tool with which to put a question to its user, and wait for the reply.
        deps: What tools get as `Context.deps`, unless a run is given its own.
        approval_expiry: How long a person has to answer, and how long their approval holds.
        talk_while_waiting: Let a conversation go on while one of its turns waits for an answer.
        notify: A webhook that is told when a run waits. Default: `TELLWHY_NOTIFY`.
        guard: Send a false claim of success back for correction, once, before the user sees it.
        checks: Functions of a `Run` that has ended, which return or yield what is wrong with it.
        mask: Replace personal data before the model and the journal see it: True, or patterns of
            your own to replace as well.
        memory: Recall long-term memories, and keep what matters of each run: True, or a `Memory`.
        memory_tools: Let the model keep facts itself, with tools, in place of the rules.
        extract: Have a model find the facts after each run instead: True, or a cheaper model.
        recall_count: The most memories that a search shows, besides the standing facts.
        recall_where: Metadata that a memory must have, and that the run gives its own, or a
            function of the `Context` that says so.
        standing_budget: About how many tokens of standing facts every run is shown.
        context_budget: About how many tokens of messages a request may hold. Default: most of
            the model's context, if its size is known.
        summarise: Summarise what the budget cuts or clips: True, or a model of its own for that.
        reflect: Record a report on each run that ends: True, or a model that adds its review.
        votes: How many samples decide each step, or other models that vote beside `model`.
        test_causes: Test what caused each write before it is judged: True, or the most requests
            that one test may make.
        max_steps: The most model decisions in a run, its answer included.
        max_repeats: Stop a run that makes the same call, to the same result, this many times.
        max_tokens: The most input and output tokens in a whole run.
        max_cost: The most US dollars in a run.
        max_seconds: The longest that a run works. Waiting for a person does not count.
    """

    _is_agent = True  # for layers below, which cannot import this class

    def __init__(
        self,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str | Callable[[Context], str | Awaitable[str]] = "",
        model: Models | None = None,
        tools: Iterable["Tool | Callable[..., Any] | MCP | Agent"] = (),
        tool_filter: Callable[[Context], Iterable[str] | Awaitable[Iterable[str]]] | None = None,
        db: Db | None = None,
        explain: Detail = "brief",
        input: type[BaseModel] | None = None,
        output: type[BaseModel] | None = None,
        policy: PolicyGiven | None = None,
        policy_functions: PolicyFunctions = (),
        attributes: Mapping[str, Any] | None = None,
        min_confidence: float | None = None,
        when_unsure: Literal["ask", "confirm"] = "ask",
        ask_user: bool = False,
        deps: Any = None,
        approval_expiry: timedelta = timedelta(days=7),
        talk_while_waiting: bool = False,
        notify: str | None = None,
        guard: bool = False,
        checks: Iterable[Callable[[Run], object]] = (),
        mask: bool | Patterns = False,
        memory: "bool | Memory" = False,
        memory_tools: bool = False,
        extract: bool | Models = False,
        recall_count: int = RECALL_COUNT,
        recall_where: Mapping[str, Any] | Callable[[Context], Mapping[str, Any]] | None = None,
        standing_budget: int = STANDING_TOKENS,
        context_budget: int | None = None,
        summarise: bool | Models = False,
        reflect: bool | Models = False,
        votes: int | Models = 1,
        test_causes: bool | int = False,
        max_steps: int = 20,
        max_repeats: int = MAX_REPEATS,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_seconds: float | None = None,
    ) -> None:
        memories = checked.memory(memory, db)
        built_in = checked.memory_tools(memory_tools, memories, extract)
        toolset = Toolset(tools, policy, policy_functions, ask_user=ask_user, built_in=built_in)
        models = resolve(model)
        config = AgentConfig(
            name=checked.name(name),
            attributes=plain_mapping(attributes, "attributes") | {"name": name},
            instructions=""
            if callable(instructions)
            else checked.text(instructions, "instructions"),
            instructions_function=instructions if callable(instructions) else None,
            tool_filter=checked.function(tool_filter, "tool_filter"),
            talk_while_waiting=bool(talk_while_waiting),
            models=models,
            limits=Limits(max_steps, max_tokens, max_cost, max_seconds),
            max_repeats=checked.max_repeats(max_repeats),
            explain=checked.explain(explain),
            output=checked.shape(output, "output"),
            min_confidence=checked.min_confidence(min_confidence),
            when_unsure=checked.when_unsure(when_unsure),
            deps=deps,
            approval_expiry=checked.approval_expiry(approval_expiry),
            mask=checked.mask(mask),
            guard=bool(guard),
            checks=CustomChecks(checks, Run),
            voters=checked.voters(votes, models),
            cause_tester=write_tester(test_causes),
            context_budget=checked.context_budget(context_budget),
            summarisers=checked.helpers(summarise, models) or [],
            memory=memories,
            recall=RecallSettings(recall_count, standing_budget, recall_where),
            memory_tools=bool(memory_tools),
            extractors=checked.helpers(extract, models) or [],
            webhook=checked.webhook(notify),
        )
        self._runner = Runner(
            self,
            config,
            toolset,
            db=db,
            description=checked.text(description, "description"),
            input=checked.shape(input, "input"),
            reviewers=checked.helpers(reflect, []),
            names_its_model=model is not None,
        )

    @property
    def name(self) -> str:
        return self._runner.name

    def run(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
        deps: Any = None,
    ) -> Run:
        """Run until it ends or waits, and return either way.

        `user` says for whom. Runs of one `conversation` go on from each other. `scope` says whose
        memories it has; by default, those of `user["id"]`. Tools get `deps` in their `Context`.
        `history` is the application's own earlier messages, used unless there is an earlier turn.
        `files` are images and PDFs, each a `File` or a path.
        """
        opening = self._runner.opening(prompt, user, conversation, scope, history, files)
        return self._runner.finish(self._runner.run(opening, None, deps))

    async def arun(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
        deps: Any = None,
    ) -> Run:
        """`run`, on the caller's event loop."""
        opening = self._runner.opening(prompt, user, conversation, scope, history, files)
        return await self._runner.run(opening, None, deps)

    def stream(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
        deps: Any = None,
        detach: bool = False,
    ) -> Stream:
        """`run`, as events and pieces of text while they happen. Use `for` or `async for`.

        The run is cancelled if its reader leaves. With `detach` it goes on to its end.
        """
        opening = self._runner.opening(prompt, user, conversation, scope, history, files)
        return Stream(lambda listener: self._runner.run(opening, listener, deps), detach=detach)

    def submit(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
        key: str | None = None,
        temporal: str | None = None,
    ) -> Run:
        """Queue a run for `tellwhy worker`, and return at once. One `key` makes one run.

        `temporal` is HOST:PORT. Default: as in Temporal's own client settings.
        """
        return self._runner.finish(
            self.asubmit(
                prompt,
                user=user,
                conversation=conversation,
                scope=scope,
                history=history,
                files=files,
                key=key,
                temporal=temporal,
            )
        )

    async def asubmit(
        self,
        prompt: str,
        *,
        user: Mapping[str, Any] | None = None,
        conversation: str | None = None,
        scope: str | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        files: Files = (),
        key: str | None = None,
        temporal: str | None = None,
    ) -> Run:
        """`submit`, on the caller's event loop."""
        fleet.check_installed()
        from tellwhy.fleet.submission import submit

        opening = self._runner.opening(prompt, user, conversation, scope, history, files)
        return await submit(self._runner, opening, key, temporal)

    def resume(
        self,
        run_id: str,
        *,
        reply: str | None = None,
        accept_changes: bool = False,
        deps: Any = None,
    ) -> Run:
        """Carry on a run that waits, has failed, or lost its process. Nothing is done twice.

        Raises `RunHeld` if another process is working on it. A tool that has changed since the
        model chose to call it is refused without `accept_changes`. `reply` answers its question
        first.
        """
        self._runner.reply(run_id, reply, "")
        return self._runner.finish(self._runner.resume(run_id, accept_changes, None, deps))

    async def aresume(
        self,
        run_id: str,
        *,
        reply: str | None = None,
        accept_changes: bool = False,
        deps: Any = None,
    ) -> Run:
        """`resume`, on the caller's event loop."""
        await off_loop(lambda: self._runner.reply(run_id, reply, ""))
        return await self._runner.resume(run_id, accept_changes, None, deps)

    def stream_resume(
        self,
        run_id: str,
        *,
        reply: str | None = None,
        accept_changes: bool = False,
        deps: Any = None,
        detach: bool = False,
    ) -> Stream:
        """`resume`, as a stream. See `stream`."""

        async def resume(listener: Listener) -> Run:
            await off_loop(lambda: self._runner.reply(run_id, reply, ""))
            return await self._runner.resume(run_id, accept_changes, listener, deps)

        return Stream(resume, detach=detach)

    def cause(self, run_id: str, step: int, *, budget: int = 60) -> Json:
        """Test what in its context decided a step, in at most `budget` requests. No tool runs."""
        record = with_earlier_turns(self._runner.store, self._runner.store.load_complete(run_id))
        test = CauseTest(
            record, step, decider(record, step, self._runner.config.all_models), budget
        )
        return self._runner.finish(test.carry_out(self._runner.store))

    def replay(self, run_id: str, *, ignore_prompt: bool = False) -> Json | None:
        """Return the first difference between a run and this agent in its place, all offline."""
        record = self._runner.store.load_complete(self._runner.store.root(run_id))
        config, records = self._runner.config_for(record), Records(self._runner.store)
        replay = Replay(record, config, records, ignore_prompt=ignore_prompt)
        return self._runner.finish(replay.play())

    def fork(
        self,
        run_id: str,
        step: int,
        *,
        result: Any = ...,
        call: int | str | None = None,
        instructions: str | None = None,
        model: Models | None = None,
        run_writes: bool = False,
    ) -> Run:
        """Begin a run that decides `step` anew, or with a `result` keeps its call and goes on.

        Writes are stubbed unless `run_writes`, and no approval carries over.
        """
        plan = self._runner.plan_fork(run_id, step, result, call, instructions, run_writes)
        runner = self._runner.launched(self._runner.launching().get("target"), model, None)
        return runner.finish(runner.fork(plan, None))

    def rerun(
        self, run_id: str, step: int, *, call: int | str | None = None, run_writes: bool = False
    ) -> Run:
        """Make one recorded call again under today's policy. Its result is the new run's answer."""
        plan = self._runner.plan_rerun(run_id, step, call, run_writes)
        return self._runner.finish(self._runner.fork(plan, None))

    def eval(
        self,
        file: str | os.PathLike[str],
        *,
        trials: int = TRIALS,
        only: Iterable[str] = (),
        concurrency: int = CONCURRENCY,
        run_writes: bool = False,
        deps: Any = None,
    ) -> list[Json]:
        """Try each scenario in a file several times, and say how many trials passed.

        Writes are stubbed unless `run_writes`. `only` names the scenarios to try.
        """
        scenarios = read_scenarios(file, [only] if isinstance(only, str) else [*only])
        work = evaluate(
            self._runner,
            scenarios,
            trials=trials,
            concurrency=concurrency,
            run_writes=run_writes,
            deps=deps,
        )
        return [summary.as_json() for summary in self._runner.finish(work)]

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, tools={self._runner.tool_names})"
