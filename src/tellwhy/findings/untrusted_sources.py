"""Find possible prompt injection: a write that is steered by a value from running text."""

import re
from collections.abc import Iterator

from tellwhy.events.state import RunState
from tellwhy.events.steps import Call
from tellwhy.findings import tool_verbs
from tellwhy.findings.finding import Finding, make_finding
from tellwhy.findings.quote import quoted
from tellwhy.provenance.field_roles import steers_a_write
from tellwhy.text.display import clip
from tellwhy.text.json_text import dumps, flatten


def untrusted_sources(state: RunState) -> Iterator[Finding]:
    """Find each such value once, and in one argument only the first, as an address has many."""
    if state.start.sees_no_user:  # who may have given it
        return
    reported: set[str] = set()
    for call in state.calls.values():
        sources = call.intent.sources if call.intent else {}
        if not any("untrusted" in one for one in sources.values()) or tool_verbs.only_reads(call):
            continue
        arguments: set[str] = set()
        for path, value in flatten(call.arguments):
            source, argument = sources.get(path, {}), re.split(r"[.\[]", path)[0]
            if "untrusted" not in source or not steers_a_write(path, value, source["passage"]):
                continue
            if str(value) in reported or argument in arguments or _only_browses(call, value):
                continue
            reported.add(str(value))
            arguments.add(argument)
            params = {"tool": call.tool, "path": path, "value": clip(dumps(value), 80)}
            params |= {"argument": argument, "reader": source["tool"]}
            place = {name: source[name] for name in ("step", "turn") if name in source}
            if "run" in source and "turn" not in source:
                place["run"] = source["run"]
            widest = next((one for one in ("turn", "run") if one in place), "step")
            code = "untrusted_source." + (f"in_{widest}" if "step" in place else "earlier")
            evidence = [f"“{source['passage']}”", quoted(call)]
            yield make_finding(state, call.step, code, "decision", evidence, **params, **place)


def _only_browses(call: Call, value: object) -> bool:
    """Following a link is no write, unless the tool is declared as one or named for sending."""
    assert call.intent
    sends = call.intent.declared_write or tool_verbs.of_tool(call.tool)
    return str(value).startswith(("http://", "https://")) and not sends
