"""A workflow as a Mermaid flowchart, with one run's path if there is one."""

import re
from collections import defaultdict
from itertools import pairwise

from tellwhy.events.state import RunState
from tellwhy.text.display import clip
from tellwhy.workflow.definition import Action, State, WorkflowDefinition

_SHAPES = {
    "end": '(["{}"])',
    "ask": '[/"{}"/]',
    "agent": '[["{}"]]',
    "workflow": '[["{}"]]',
    "parallel": '{{{{"{}"}}}}',
}


def mermaid(definition: WorkflowDefinition, run: RunState | None) -> str:
    # Ids of our own, since a state may be called `end`, which Mermaid reserves.
    ids = {name: f"s{number}" for number, name in enumerate(definition.states)}
    lines = ["flowchart TD", "    begin((start))"]
    lines += (f"    {ids[name]}{_node(state)}" for name, state in definition.states.items())
    edges = _edges(definition)
    steps = _steps(run, definition) if run else {}
    for way in steps:
        edges.setdefault(way, ("-.->", ""))
    for (start, end), (arrow, label) in edges.items():
        parts = [label]
        if (start, end) in steps:
            parts.append(f"step {clip(', '.join(map(str, steps[start, end])), 40)}")
        text = ": ".join(filter(None, parts))
        labelled = f'{arrow}|"{_escaped(text)}"|' if text else arrow
        lines.append(f"    {ids[start] if start else 'begin'} {labelled} {ids[end]}")
    if steps:
        places = ",".join(str(at) for at, way in enumerate(edges) if way in steps)
        lines.append(f"    linkStyle {places} stroke:#d97706,stroke-width:3px")
        lines.append("    classDef visited fill:#fde68a,stroke:#d97706,color:#000")
        lines.append(f"    class {','.join(dict.fromkeys(ids[end] for _, end in steps))} visited")
    return "\n".join(lines)


def _edges(definition: WorkflowDefinition) -> dict[tuple[str | None, str], tuple[str, str]]:
    edges: dict[tuple[str | None, str], tuple[str, str]] = {(None, definition.start): ("-->", "")}

    def add(start: str, end: str, arrow: str, label: str) -> None:
        if (start, end) in edges:
            arrow, before = edges[start, end]
            label = f"{before or 'else'} or {label or 'else'}"
        edges[start, end] = arrow, label

    for name, state in definition.states.items():
        for to, label in state.edges():
            add(name, to, "-->", label)
        for kind, to in definition.targets(definition.on_error | state.on_error).items():
            if to != name and state.kind != "end":
                add(name, to, "-.->", "error" if kind == "any" else f"{kind} error")
        written = definition.written["states"][name]
        if (
            definition.escape
            and definition.escape != name
            and {"max_visits", "progress"} & written.keys()
        ):
            add(name, definition.escape, "-.->", "stuck")
    return edges


def _steps(
    run: RunState, definition: WorkflowDefinition
) -> dict[tuple[str | None, str], list[int]]:
    made = [(event.state, event.step) for event in run.decisions if event.state]
    steps = defaultdict(list)
    for (start, _), (end, step) in pairwise([(None, 0), *made]):
        if end in definition.states and (start is None or start in definition.states):
            steps[start, end].append(step)
    return dict(steps)


def _node(state: State) -> str:
    lines = [state.name, "parallel"] if state.kind == "parallel" else [state.name]
    for branch, action in state.actions.items():
        lines.append(f"{branch}: {_does(action)}" if branch else _does(action))
    return _SHAPES.get(state.kind, '["{}"]').format("<br>".join(map(_escaped, lines)))


def _does(action: Action) -> str:
    named = action.tool and action.kind not in ("ask", "prompt")
    does = f"{action.kind} {action.tool.name}" if action.tool and named else action.kind
    return f"{does} ({action.models[0]})" if action.models else does


def _escaped(text: str) -> str:
    """Turn whatever Mermaid or HTML would read as markup into an entity."""
    return re.sub(r"""["#&<>`|%;\\$]""", lambda sign: f"#{ord(sign[0])};", clip(text, 120))
