"""The commands that load an agent."""

import sys
from typing import Annotated

import typer

from tellwhy.cli.live import LiveView
from tellwhy.cli.output import AsJson, Db, complain, page_width, show, show_json, stdout_reserved
from tellwhy.cli.targets import load
from tellwhy.core.jsontext import Json, as_text, dumps
from tellwhy.core.schema import branches, type_name
from tellwhy.explain.page import Page, styled

Target = Annotated[
    str, typer.Argument(help="file.py:name, module:name, or a bundled example: refund.")
]


def run(
    target: Target,
    prompt: Annotated[str, typer.Argument(help="What the agent should do.")],
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help="Use this model instead. Repeat it to add fallbacks."),
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent and print its answer. Exits with 1 if it ends without one."""
    with stdout_reserved():
        agent = load(target)._overridden(model, db)
    live = sys.stdout.isatty() and not as_json
    try:
        if live:
            stream, view = agent.stream(prompt), LiveView(page_width())
            for event in stream:
                view.show(event)
            state = stream.run._state
        else:
            with stdout_reserved():
                state = agent.run(prompt)._state
    except KeyboardInterrupt:
        complain("Interrupted. `tellwhy why last` tells how far the run came.")
        raise typer.Exit(1) from None
    if as_json:
        show_json({"id": state.id, "status": state.status, "answer": state.answer})
    elif state.status == "done" and not live:
        show(styled(as_text(state.answer)))
    if state.status != "done":
        complain(f"Run {state.id} {state.status}. {state.cause}")
        raise typer.Exit(1)
    if not as_json:
        show(
            styled((f"Run {state.id} is done. See why: tellwhy why {state.id}", "dim")),
            to_stderr=True,
        )


def tools(target: Target, db: Db = None, as_json: AsJson = False) -> None:
    """Print the catalogue of tools that an agent's model sees."""
    from tellwhy.tools.tool import catalogue_entry

    with stdout_reserved():
        agent = load(target)
    entries = [catalogue_entry(tool) for tool in agent._setup.tools.values()]
    if as_json:
        show_json(entries)
        return
    page = Page(page_width())
    page.add(
        "", (agent.name, "bold"), f" has {len(entries) or 'no'} tool{'s' * (len(entries) != 1)}."
    )
    for entry in entries:
        page.gap()
        _describe(page, entry)
    show(page.text())


def _describe(page: Page, tool: Json) -> None:
    effect = (tool["effect"], "green" if tool["effect"] == "read" else "yellow")
    page.add("", (tool["name"], "bold cyan"), " · ", effect)
    if tool["description"]:
        page.add("  ", tool["description"])
    schema = tool["parameters"]
    for index, (name, inner) in enumerate(schema["properties"].items()):
        details = branches(inner, schema)[0]
        default = f"default {dumps(details['default'])}" if "default" in details else "optional"
        need = "" if name in schema.get("required", ()) else f", {default}"
        kind = (f" ({type_name(inner, schema)}{need}) ", "dim")
        page.add(
            (f"  {'' if index else 'Takes':<12}", "dim"), name, kind, details.get("description", "")
        )
    notes = {
        "Returns": tool["returns"],
        "Use when": tool["use_when"],
        "Avoid when": tool["avoid_when"],
        "Can fail": "; ".join(tool["failure_modes"]),
        "Timeout": tool["timeout"] and f"{tool['timeout']:g} s",
    }
    for label, note in notes.items():
        if note:
            page.add((f"  {label:<12}", "dim"), note)
