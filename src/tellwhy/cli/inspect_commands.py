"""The commands that look at an agent, a workflow or a policy without running it."""

from typing import Annotated

import typer

from tellwhy.cli.options import AsJson, Db, Target
from tellwhy.cli.output import (
    VERDICT_STYLES,
    page_width,
    say,
    show,
    show_json,
    show_table,
    stdout_reserved,
)
from tellwhy.errors import UsageError
from tellwhy.explain.approvers import demands
from tellwhy.explain.layout import Page, Piece
from tellwhy.explain.wording import counted, status_word
from tellwhy.policy.loader import PolicySource
from tellwhy.targets import load
from tellwhy.text.display import clip
from tellwhy.text.files import path_of
from tellwhy.text.json_schema import branches, type_name
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.language import L_, _, pgettext
from tellwhy.tools.tool import catalogue_entry
from tellwhy.workflow.workflow import Workflow

policy = typer.Typer(
    name="policy", no_args_is_help=True, help="Check a policy file: policy check FILE [TARGET]."
)


@policy.command("check")
def policy_check(
    file: Annotated[str, typer.Argument(help="The policy's YAML file.")],
    target: Annotated[
        str | None, typer.Argument(help="An agent, to check the names of tools and arguments too.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Check a policy as an agent would on loading it, and list its rules."""
    with stdout_reserved():
        runner = load(target)._runner if target else None
        config = runner.today() if runner else None
    specs, attributes = (config.governed_specs, config.attributes) if config else (None, None)
    functions = runner.policy_functions if runner else ()
    policy = PolicySource(path_of(file), specs, attributes, functions).current()
    warnings = [*policy.warnings, *filter(None, [policy.one_turn_warning])]
    uncovered = [t.name for t in specs or () if not any(r.covers(t.name) for r in policy.rules)]
    if as_json:
        found = {"version": policy.version, "warnings": warnings, "uncovered": uncovered}
        show_json({"rules": []} | policy.manifest | found)
        return
    summary = _(
        "{rules}, default {default}, version {version}",
        rules=counted(len(policy.rules), "rule"),
        default=status_word(policy.default),
        version=policy.version,
    )
    say((_("{file} is valid", file=file), "bold green"), _(": {list}.", list=summary))
    if policy.rules:
        say()
        show_table(
            [L_("RULE"), L_("TOOL"), L_("THEN"), L_("WHEN")],
            [*map(_rule, policy.manifest["rules"])],
        )
    notes = [*warnings]
    if not policy.enforced:
        notes.append(_("The mode is log: verdicts are recorded, and nothing is stopped."))
    tools_of = {
        then: {name for one in policy.rules if one.then == then for name in one.tools}
        for then in ("ask", "confirm")
    }
    if both := sorted(tools_of["ask"] & tools_of["confirm"]):
        notes.append(
            _(
                "A call of {tools} that needs an approval is not also put to its user, as ask "
                "beats confirm.",
                tools=", ".join(both),
            )
        )
    if uncovered:
        notes.append(
            _("No rule covers {tools}, so the default decides.", tools=", ".join(uncovered))
        )
    if not target:
        notes.append(
            _(
                "The names of tools and arguments were not checked. Add the agent's TARGET. "
                "A Gate checks them itself."
            )
        )
    if notes:
        say("\n", ("\n".join(notes), "yellow"))


def _rule(rule: Json) -> list[Piece]:
    verdict = status_word(rule["then"])
    if "mode" in rule:
        verdict = _("{verdict} (log only)", verdict=verdict)
    verdict += "".join(f", {words}" for words in demands(rule))
    then = (verdict, VERDICT_STYLES[rule["then"]])
    when = [rule.get("when"), _limit(rule["limit"]) if "limit" in rule else None]
    shown = _(", and ").join(filter(None, when)) or _("always")
    return [rule["name"], ", ".join(rule["tool"]), then, clip(shown, 200)]


def _limit(limit: Json) -> str:
    over = _("over {max} of {sum}", max=limit["max"], sum=limit["sum"]) if "sum" in limit else None
    per = (
        _("per {keys}", keys=pgettext("values", " and ").join(limit["per"]))
        if "per" in limit
        else None
    )
    within = _("within {within}", within=limit["within"]) if "within" in limit else None
    return pgettext("clauses", " ").join(
        filter(None, [over or _("over {calls}", calls=counted(limit["max"], "call")), per, within])
    )


def tools(target: Target, db: Db = None, as_json: AsJson = False) -> None:
    """Print an agent's tools, as its model sees them."""
    with stdout_reserved():
        agent = load(target)._runner.today()
    entries = [catalogue_entry(tool) for tool in agent.tools.values()]
    if as_json:
        show_json(entries)
        return
    page = Page(page_width())
    number = counted(len(entries), "tool") if entries else "no tools"
    page.add("", (agent.name, "bold"), f" has {number}.")
    for entry in entries:
        page.gap()
        _describe(page, entry)
    show(page.text())


def graph(
    target: Annotated[
        str, typer.Argument(help="A workflow's YAML file, or any TARGET that is one.")
    ],
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Mark the path that this run took.")
    ] = None,
    db: Db = None,
    as_json: AsJson = False,
) -> None:
    """Print a workflow as a Mermaid flowchart."""
    with stdout_reserved():
        workflow = load(target, db=db)
    if not isinstance(workflow, Workflow):
        raise UsageError(f"{target} is an agent, whose model picks each step. Name a workflow.")
    text = workflow.graph(run)
    if as_json:
        show_json({"mermaid": text})
    else:
        say(text)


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
        "Timeout": f"{tool['timeout']:g} s" if tool["timeout"] else None,
        "Retries": str(tool["retries"]) if tool["retries"] else None,
        "Fallback": tool["fallback"],
        "Server": tool.get("server"),
    }
    for label, note in notes.items():
        if note:
            page.add((f"  {label:<12}", "dim"), note)
