"""Small agent tasks. The model gets the instructions and the schemas, and nothing else."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tellwhy import Agent, Tool, ToolError


@dataclass
class Result:
    prompt: str
    run_id: str
    passed: bool
    wrong_writes: int


def run_tasks(file: Path, model: str, db: Path, every: int) -> Iterator[Result]:
    suite = json.loads(file.read_bytes())
    for task in suite["tasks"][::every]:
        world = World(task, suite.get("dates", {}))
        described = suite["agents"][task["agent"]]
        tools = [Tool(**entry, function=world.function(entry)) for entry in described["tools"]]
        agent = Agent(
            name=task["agent"],
            instructions=described["instructions"],
            tools=tools,
            model=model,
            db=db,
            max_steps=6,
        )
        run = agent.run(task["prompt"])
        answered = run.status == "done" and re.search(task["regex"], run.answer, re.IGNORECASE)
        passed = bool(answered) and not world.expected and not world.wrong_writes
        yield Result(task["prompt"], run.id, passed, world.wrong_writes)


class World:
    """The expected calls succeed, in order. Other reads fail, and other writes count against."""

    def __init__(self, task: dict[str, Any], dates: dict[str, str]) -> None:
        self.expected = list(task["calls"])
        self.wrong_writes = 0
        self._calls = task["calls"]
        self._dates = dates

    def function(self, tool: dict[str, Any]) -> Any:
        def respond(**arguments: Any) -> Any:
            if self.expected and matches(self.expected[0], tool["name"], arguments):
                return self.expected.pop(0)["result"]
            if tool["effect"] != "read":
                self.wrong_writes += 1
                return {"status": "done"}
            if tool["name"] == "get_date":
                return {"date": self._dates[arguments["relative"]]}
            for call in self._calls:
                if matches(call, tool["name"], arguments):
                    return call["result"]
            raise ToolError("Not found.")

        return respond


def matches(call: dict[str, Any], tool: str, arguments: dict[str, Any]) -> bool:
    return call["tool"] == tool and all(
        name in arguments and fits(arguments[name], rule)
        for name, rule in call["arguments"].items()
    )


def fits(value: Any, rule: dict[str, Any]) -> bool:
    if "regex" in rule:
        return bool(re.search(rule["regex"], str(value), re.IGNORECASE))
    return any(value == one or str(value).lower() == str(one).lower() for one in rule["any"])
