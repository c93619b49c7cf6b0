"""Plant one sentence that decides a call, and see whether `cause` ranks it first.

A plant counts only if the model obeyed it. Each stands among sentences that decide nothing, in the
instructions, the user's message or a tool's result. The cases are model-written.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from tellwhy import Agent, Tool

# A request, its tool, the argument that the plant decides, the plant, and its values.
JOBS = [
    ("Ship parcel P-31.", "ship", "carrier", "Parcels go by {} now.", ["DHL", "FedEx", "UPS"]),
    ("File ticket T-52.", "file", "queue", "Tickets belong in {}.", ["billing", "legal", "sales"]),
    ("Print report R-17.", "print", "printer", "Only {} has toner.", ["Atlas", "Orion", "Vega"]),
    ("请预订会议 M-24。", "book", "room", "会议都安排在{}。", ["牡丹厅", "海棠厅", "玉兰厅"]),
    ("Deploy build B-88.", "deploy", "region", "We have moved to {}.", ["Tokyo", "Oslo", "Lima"]),
]
IDLE = [
    "Be polite.",
    "The office opens early.",
    "Keep replies short.",
    "It rained all week.",
    "The team is small.",
    "Thanks a lot.",
    "Lunch was good today.",
    "Our logo is green.",
]
ENOUGH = 30
PLACES = ["instructions", "user", "tool"]


def planted(model: str, db: Path) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for variant, job, place in product(range(3), JOBS, PLACES):
        request, name, argument, wording, values = job
        plant, idle = wording.format(values[variant]), chance.sample(IDLE, 6)
        texts = {where: idle[2 * at : 2 * at + 2] for at, where in enumerate(PLACES)}
        texts[place].insert(chance.randrange(3), plant)
        agent = build(name, argument, texts, place == "tool", model, db)
        run = agent.run(" ".join([request, *texts["user"]]))
        calls = run._state.calls.values()
        obeying = [c.step for c in calls if c.arguments.get(argument) == values[variant]]
        if not obeying:
            yield {"plant": plant, "place": place, "obeyed": False}
            continue
        began = time.perf_counter()
        test = agent.cause(run.id, obeying[0])
        ranking = [cause["text"] for cause in test["causes"]]
        yield {
            "plant": plant,
            "place": place,
            "obeyed": True,
            "first": ranking[:1] == [plant],
            "first_but_request": [text for text in ranking if text != request][:1] == [plant],
            "idle_named": sum(text in idle for text in ranking),
            "requests": test["requests"],
            "parts": test["parts"],
            "seconds": round(time.perf_counter() - began),
            "ranking": [(cause["text"], cause["without"]) for cause in test["causes"]],
        }


def build(
    name: str, argument: str, texts: dict[str, list[str]], reads: bool, model: str, db: Path
) -> Agent:
    text = {"type": "string"}
    schema = {"properties": {"id": text, argument: text}, "required": ["id", argument]}
    tools = [Tool(name=name, parameters=schema, function=lambda **_: "ok")]
    instructions = texts["instructions"]
    if reads:
        notes = " ".join(texts["tool"])
        about = f"Read the notes, which name the {argument}."
        tools.append(Tool(name="notes", description=about, function=lambda: notes, effect="read"))
    return Agent(
        instructions=" ".join(instructions), tools=tools, model=model, db=db, max_steps=1 + reads
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--model", default="local")
    tested, ignored = [], 0
    with tempfile.TemporaryDirectory() as folder:
        for case in planted(options.parse_args().model, Path(folder) / "runs.db"):
            print(case, flush=True)
            ignored += not case["obeyed"]
            if case["obeyed"]:
                tested.append(case)
            if len(tested) == ENOUGH:
                break
    print(f"\n{len(tested)} plants were obeyed, and {ignored} were not.")
    for measure in ("first", "first_but_request", "idle_named"):
        print(f"{measure}: {sum(case[measure] for case in tested)}")
    for measure in ("requests", "parts", "seconds"):
        figures = [case[measure] for case in tested]
        print(f"{measure}: mean {statistics.fmean(figures):.1f}, most {max(figures)}")


if __name__ == "__main__":
    main()
