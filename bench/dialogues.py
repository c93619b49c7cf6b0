"""Whether a later run is shown what a user last said, and not what they took back."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tellwhy import Agent, Memory
from tellwhy.testing import ScriptedModel

CASES = Path(__file__).parent.parent / "tests/cases"
INSTRUCTIONS = (
    "You are a personal assistant with a long-term memory. When the user tells you a lasting fact "
    "or wish, remember it. When one changes, correct it. When asked to forget one, forget it."
)


class Judged(NamedTuple):
    question: dict[str, Any]
    shown: list[str]
    erased: list[str]  # what was forgotten in its dialogue

    def _place(self, needles: list[str]) -> int | None:
        return next((at for at, text in enumerate(self.shown) if holds(text, needles)), None)

    @property
    def wrongly_erased(self) -> bool:
        return any(holds(text, self.question["current"]) for text in self.erased)

    @property
    def current_place(self) -> int | None:
        return self._place(self.question["current"])

    @property
    def stale_as_current(self) -> bool:
        """Whether a stale fact is shown, and the current one neither with it nor before it."""
        stale, current = self._place(self.question["stale"]), self.current_place
        return stale is not None and (current is None or stale < current)


def holds(text: str, needles: list[str]) -> bool:
    return any(needle.lower() in text.lower() for needle in needles)


def tell(listener: Agent, message: str, scope: str, *, to_the_end: bool) -> None:
    """An answer changes no memory, and takes a local model long to write."""
    for event in listener.stream(message, scope=scope):
        if event.text and not to_the_end:
            break


def judged(dialogues: list[dict[str, Any]], memory: Memory, **keeper: Any) -> Iterator[Judged]:
    """Each message is a conversation of its own. Questions only recall, so need no real model."""
    settings = {"model": ScriptedModel(["Noted."])} | keeper
    listener = Agent(memory=memory, instructions=INSTRUCTIONS, **settings)
    asker = Agent(memory=memory, model=ScriptedModel(["Hm."]), memory_tools=True)
    for dialogue in dialogues:
        scope, kept = dialogue["name"], {}
        for message in dialogue["messages"]:
            tell(listener, message, scope, to_the_end="memory_tools" not in keeper)
            kept |= {one.id: one.text for one in memory.entries(scope)}
        erased = [text for id, text in kept.items() if memory.get(id).forgotten_at]
        for question in dialogue["questions"]:
            run = asker.run(question["ask"], scope=scope)
            shown = [one["text"] for one in run._state.recalls[0].memories]
            yield Judged(question, shown, erased)


def report(name: str, results: list[Judged]) -> None:
    wanted = [one for one in results if one.question["current"]]
    over = [one for one in results if one.question["stale"]]
    figures = {
        "the current fact is the first memory shown": [one.current_place == 0 for one in wanted],
        "it is shown, and before any stale one": [
            one.current_place is not None and not one.stale_as_current for one in wanted
        ],
        "a stale or forgotten fact is shown as current": [one.stale_as_current for one in over],
        "the current fact was erased by mistake": [one.wrongly_erased for one in wanted],
    }
    for what, some in figures.items():
        print(f"{name}: {what}: {sum(some)} of {len(some)} ({sum(some) / len(some):.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=CASES / "dialogues_held_out.json")
    parser.add_argument("--tools", metavar="MODEL", help="let this model keep facts with the tools")
    parser.add_argument("--extract", metavar="MODEL", help="let this model extract them")
    parser.add_argument("--keywords", action="store_true", help="use no embedder and no reranker")
    parser.add_argument("--steps", type=int, default=2, help="that such a model may take")
    parser.add_argument("--every", type=int, default=1, help="take every Nth dialogue only")
    parser.add_argument("--db", type=Path, help="keep the runs here, for `tellwhy why`")
    given = parser.parse_args()
    dialogues = json.loads(given.cases.read_bytes())[:: given.every]
    keeper: dict[str, Any] = {"extract": given.extract} if given.extract else {}
    if given.tools:
        keeper = {"model": given.tools, "memory_tools": True, "max_steps": given.steps}
    with tempfile.TemporaryDirectory() as folder:
        db = given.db or Path(folder, "bench.db")
        memory = Memory(db, embedder=None) if given.keywords else Memory(db)
        name = "tools" if given.tools else "extraction" if given.extract else "rules"
        report(name, [*judged(dialogues, memory, **keeper)])


if __name__ == "__main__":
    main()
