"""The first step on the Berkeley Function Calling Leaderboard's questions, matched its way."""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellwhy import Agent, Tool

TYPES = {"dict": "object", "float": "number", "tuple": "array"}


@dataclass
class Result:
    question: str
    run_id: str
    right: bool
    called: bool
    confidence: float | None


def run_questions(
    folder: Path, category: str, model: str, db: Path, every: int
) -> Iterator[Result]:
    name = f"BFCL_v4_{category}.jsonl.gz"
    key = folder / "possible_answer" / name
    answers = {row["id"]: row["ground_truth"][0] for row in read(key)} if key.exists() else {}
    for question in read(folder / name)[::every]:
        tools = [
            Tool(
                name=function["name"],
                description=function["description"],
                parameters=json_schema(function["parameters"]),
                function=lambda **_: "ok",
            )
            for function in question["function"]
        ]
        agent = Agent(name=question["id"], tools=tools, model=model, db=db, max_steps=1)
        stream = agent.stream(question["question"][0][-1]["content"])
        events = list(stream)
        decision = next((event.facts for event in events if event.kind == "decision"), {})
        calls = [(e.facts["tool"], e.body["arguments"]) for e in events if e.kind == "call"]
        if category == "irrelevance":
            right = bool(decision) and not calls
        else:
            ((tool, allowed),) = answers[question["id"]].items()
            right = len(calls) == 1 and calls[0][0] == tool and agrees(calls[0][1], allowed)
        yield Result(question["id"], stream.run.id, right, bool(calls), decision.get("confidence"))


def read(file: Path) -> list[Any]:
    with gzip.open(file) as lines:
        return [json.loads(line) for line in lines if line.strip()]


def json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """BFCL writes types as Python does."""
    result = {key: value for key, value in schema.items() if (key, value) != ("type", "any")}
    if "type" in result:
        result["type"] = TYPES.get(result["type"], result["type"])
    if "items" in result:
        result["items"] = json_schema(result["items"])
    if "properties" in result:
        result["properties"] = {k: json_schema(v) for k, v in result["properties"].items()}
    return result


def agrees(given: dict[str, Any], allowed: dict[str, list[Any]]) -> bool:
    """Every argument has one of its allowed values. An allowed "" means it may be left out."""
    return given.keys() <= allowed.keys() and all(
        any(same(given[name], one) for one in values) if name in given else "" in values
        for name, values in allowed.items()
    )


def same(value: Any, allowed: Any) -> bool:
    if isinstance(allowed, dict):
        return isinstance(value, dict) and agrees(value, allowed)
    if isinstance(allowed, list):
        return (
            isinstance(value, list)
            and len(value) == len(allowed)
            and all(map(same, value, allowed))
        )
    if isinstance(allowed, str) and isinstance(value, str):
        return standard(value) == standard(allowed)
    return bool(value == allowed)


def standard(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
