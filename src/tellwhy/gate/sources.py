"""Provenance for the gate: where a call's values came from, through masking and parents."""

from functools import partial
from typing import Any

from tellwhy.events.explanation import Source
from tellwhy.events.state import RunState
from tellwhy.events.steps import Call, Step
from tellwhy.gate.conversation import Conversation
from tellwhy.masking.masker import Masker
from tellwhy.policy.call_history import unmasked_in_team
from tellwhy.provenance.tracer import SourceTracer
from tellwhy.text.display import clip
from tellwhy.text.json_text import Json, as_text, flatten

Sources = dict[str, Source]  # by the path of each value


class RunSources:
    """A masked run is traced twice: a policy judges by originals, and the record quotes none."""

    def __init__(
        self,
        state: RunState,
        masker: Masker,
        instructions: list[str | Json],
        parent: "RunSources | None",
        earlier: Conversation | None,
    ) -> None:
        self._state = state
        self._masker = masker
        self._parent = parent
        self._shown = self._clear = SourceTracer("", None, earlier.shown if earlier else None)
        self._shown.other_names = masker.other_names
        if masker.masks:
            self._clear = SourceTracer(
                "", partial(unmasked_in_team, state), earlier.clear if earlier else None
            )
        self._tracers = {self._shown, self._clear}
        for tracer in self._tracers:
            for told in instructions:
                tracer.add_instructions(masker.mask(told))
            if state.start.history:
                tracer.add_history(state.start.history, state.messages[: state.opening])
            tracer.add_request(state.start)
        self._prepared = 0  # steps whose memories and cuts the tracers have
        self._children: dict[str, RunSources] = {}  # of the present step, by their runs
        self._asking: RunSources | None = None  # the one whose call is being judged
        if parent:
            parent._children[state.id] = self

    @property
    def tracer(self) -> SourceTracer:
        """What the model has been shown, up to the latest step's decision."""
        for step in self._state.steps[self._prepared :]:
            for tracer in self._tracers:
                tracer.add_memories(step)
        self._prepared = len(self._state.steps)
        return self._shown

    def add_step(self, step: Step) -> None:
        for tracer in {self.tracer, self._clear}:
            tracer.add_step(step)
        self._clear.add_child_results(self._state.below(step.calls))
        self._children.clear()

    def add_copied(self, calls: list[Call]) -> None:
        """Add calls from before the run, whose results its conversation has seen returned."""
        self._clear.add_child_results(calls)

    def add_edits(self, call: Call) -> None:
        for tracer in self._tracers:
            tracer.add_edits(call)

    def of(self, arguments: Json, schema: Json) -> tuple[Sources, Sources]:
        """Return the arguments' sources for the policy, and the same for the record."""
        masked = self._trace(arguments, schema, clear=False)
        if self._clear is self._shown or not self._state.originals:
            return masked, masked
        clear = self._trace(arguments, schema, clear=True)
        values = dict(flatten(self.masked(arguments)))
        recorded = {
            path: self._masked_source(source, masked.get(path), value)
            for (path, value), source in zip(values.items(), clear.values(), strict=True)
        }
        return clear, recorded

    def focus(self, child: "RunSources | None" = None) -> None:
        """Tell those above whose call is about to be judged, as several children may be at work."""
        self._asking = child
        if self._parent:
            self._parent.focus(self)

    def returned(self, value: object, tool: str, since: int | None) -> bool:
        """Tell whether a tool gave this value back, in this run or in a child at work."""
        wanted = self.masked(value) if self._clear is self._shown else value
        if self._clear.returned(wanted, tool, since):
            return True
        if not self._children:
            return False
        latest = (
            self._children.get(one.child or "") for one in reversed(self._state.calls.values())
        )
        child = self._asking or next(filter(None, latest), None)
        return child is not None and child.returned(value, tool, 0)

    def masked(self, value: Any) -> Any:
        """Return a value as the record has it. With no originals, nothing was ever hidden."""
        masker = self._masker
        return masker.mask(value) if masker.originals or masker.masks else value

    def _trace(self, arguments: Json, schema: Json, *, clear: bool) -> Sources:
        """A child's request is no user's word. What it took from there is traced in its parent."""
        shown = self.tracer
        if clear and self._clear is not shown:
            sources = self._clear.trace(arguments, schema)
        else:
            sources = shown.trace(self.masked(arguments), schema)
        if not self._parent:
            return sources
        handed = [path for path, one in sources.items() if one.origin == "user" and not one.step]
        above = self._parent._trace(arguments, schema, clear=clear) if handed else {}
        id = self._parent._state.id
        found = (path for path in handed if path in above)
        return sources | {path: above[path]._replace(run=above[path].run or id) for path in found}

    def _masked_source(self, source: Source, in_masked: Source | None, value: Any) -> Source:
        """A quote of the originals may cut a value in two, and no pattern would find the half."""
        field, formula = self.masked([source.field, source.formula])
        source = source._replace(field=field, formula=formula)
        shown = clip(as_text(value), 120)
        passage = source.passage and ((in_masked and in_masked.passage) or shown)
        source = source._replace(passage=passage)
        if in_masked:
            in_masked = in_masked._replace(untrusted=source.untrusted, passage=passage)
            if in_masked._replace(quote=source.quote, near=source.near, span=source.span) == source:
                return in_masked
            is_same_text = (in_masked.run, in_masked.at) == (source.run, source.at)
            if (
                is_same_text
                and in_masked.span
                and not source.span
                and source.field != in_masked.field
            ):
                # Masking has left JSON text unreadable, so the record has it as one text.
                is_around = (source.field or "").startswith(in_masked.field or "")
                source = source._replace(span=in_masked.span if is_around else None)
        if source.near:
            return Source(source.kind)
        return source._replace(quote=source.quote and shown)
