"""Write a turn as the messages of Chat Completions, which most applications keep."""

from collections.abc import Iterator, Mapping

from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.text.json_text import Json, as_text, dumps
from tellwhy.text.placeholders import unmasked, unmasked_text


def chat_messages(run: RunState, originals: Mapping[str, str]) -> list[Json]:
    """List what the user, the model and the tools said, with these masked values restored."""
    messages: list[Json] = []
    if not run.start.manifest:  # it was erased or pruned
        return messages
    if run.start.prompt and not run.start.prompt_comes_later:
        messages.append({"role": "user", "content": unmasked_text(run.start.prompt, originals)})
    for step in run.steps:
        messages += _of_step(run.id, step, originals)
        for heard in step.heard:
            if heard.role == "user" and heard.text:  # in an imported conversation
                messages.append({"role": "user", "content": heard.text})
    return messages


def _of_step(run_id: str, step: Step, originals: Mapping[str, str]) -> Iterator[Json]:
    was_sent_back = step.notice is not None and step.notice.about != "loop"
    if not step.decision or was_sent_back:
        return
    text = unmasked_text(step.decision.text, originals)
    # Providers refuse a call without its result, so those of an open step are left out.
    results = step.results if step.settled else []
    given = {call["id"]: call.get("arguments", {}) for call in step.decision.calls}
    calls = [
        {
            "id": f"{run_id}-{result.call_id}",  # unique among the turns
            "type": "function",
            "function": {
                "name": result.tool,
                "arguments": dumps(unmasked(given[result.call_id], originals)),
            },
        }
        for result in results
    ]
    if calls:
        yield {"role": "assistant", "content": text or None, "tool_calls": calls}
    elif text:
        yield {"role": "assistant", "content": text}
    for call, result in zip(calls, results, strict=True):
        content = as_text(unmasked(result.value, originals))
        yield {"role": "tool", "tool_call_id": call["id"], "content": content}
