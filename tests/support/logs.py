"""Other frameworks' records, built small."""

import json
from pathlib import Path

from tellwhy import Journal


def conversation(request, *calls, reply="Done."):
    """OpenAI messages. A call is (tool, arguments, result)."""
    messages = [{"role": "user", "content": request}]
    for number, (tool, arguments, result) in enumerate(calls):
        function = {"name": tool, "arguments": json.dumps(arguments, ensure_ascii=False)}
        made = [{"id": f"call_{number}", "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": None, "tool_calls": made})
        messages.append({"role": "tool", "tool_call_id": f"call_{number}", "content": result})
    return [*messages, {"role": "assistant", "content": reply}]


def imported(content, name="runs.jsonl"):
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Journal().import_runs(name)


def found(messages):
    done = imported({"messages": messages})
    assert not done.problems
    return Journal().check(done.runs[0]["id"])


def kinds(findings):
    return [(finding.step, finding.kind) for finding in findings]
