"""Trajectories in version 1 of Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from typing import Any

from tellwhy.importers.chat_logs import Conversation
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import Transcript, as_list, first, has, result_part, text_or_none
from tellwhy.text.json_text import Json


def matches(value: Any) -> bool:
    return has(value, "schema_version") and str(value["schema_version"]).startswith("ATIF-")


def read(record: Json) -> Transcript:
    if not str(version := record.get("schema_version", "ATIF-v1.")).startswith("ATIF-v1."):
        raise ValueError(f"it is {version!s:.20}, and only ATIF-v1 is known")
    agent, conversation = record.get("agent") or {}, Conversation()
    for step in record["steps"]:
        conversation.add_all([_message(step, agent), *_results(step)])
    return conversation.transcript(
        "atif",
        first(record, "trajectory_id", "session_id"),
        agent=text_or_none(agent.get("name")),
        tools=read_tools(agent.get("tool_definitions")),
        children=[*map(read, as_list(record.get("subagent_trajectories")))],
    )


def _message(step: Json, agent: Json) -> Json:
    metrics = step.get("metrics") or {}
    calls = [
        {"id": one.get("tool_call_id"), "name": one["function_name"], "args": one.get("arguments")}
        for one in as_list(step.get("tool_calls"))
    ]
    return {
        "role": "assistant" if step["source"] == "agent" else step["source"],
        "content": step.get("message"),
        "tool_calls": calls,
        "timestamp": step.get("timestamp"),
        "model": step.get("model_name") or agent.get("model_name"),
        "usage": metrics,
        "cost": metrics.get("cost_usd"),
    }


def _results(step: Json) -> Iterator[Json]:
    results = as_list((step.get("observation") or {}).get("results"))
    calls = as_list(step.get("tool_calls"))
    if len(results) == 1 and not results[0].get("source_call_id") and calls:
        # It is of the whole step, as a terminal's screen is after several commands.
        results = [results[0] | {"source_call_id": call.get("tool_call_id")} for call in calls]
    for result in results:
        extra = (step.get("extra") or {}) | (result.get("extra") or {})
        failed = bool(first(extra, "is_error", "tool_result_is_error"))
        content = first(result, "content", "subagent_trajectory_ref") or ""
        if calls or result.get("source_call_id"):
            part = result_part(result.get("source_call_id"), None, content, failed=failed)
            yield {"role": "tool", "content": [part]}
        else:
            yield {"role": "system", "content": result.get("content")}
