"""What has to stay in front of a model when its history is cut. It is read from the record."""

from collections import Counter, deque
from collections.abc import Iterable

from tellwhy.core.context import READER
from tellwhy.core.events import present
from tellwhy.core.jsontext import Json, dumps, rough_tokens
from tellwhy.core.state import RunState
from tellwhy.core.steps import Step
from tellwhy.core.wording import call_text, clip
from tellwhy.evidence import stress
from tellwhy.evidence.actions import only_reads

_MOST_CONSTRAINTS = 200
_MOST_CALLS = 50  # changes, and as many reads
_LONGEST_GOAL = 4_000  # characters


class WorkingMemory:
    """It goes on from the conversation's earlier runs. Give it this run's steps in turn."""

    def __init__(self, state: RunState) -> None:
        before, prompt = state.history.get("working", {}), state.start.body["prompt"]
        self.goal: Json = before.get("goal") or {
            "text": clip(prompt, _LONGEST_GOAL),
            "run": state.id,
        }
        self.constraints: list[Json] = list(before.get("constraints", ()))
        self.plan: list[str] = []
        self._run = state.id
        self._counts = Counter(before.get("counts", {}))
        self._changes = deque(before.get("changes", ()), _MOST_CALLS)
        self._reads = deque(before.get("reads", ()), _MOST_CALLS)
        known = {one["text"] for one in self.constraints}
        for sentence in dict.fromkeys(filter(stress.is_binding, stress.statements(prompt))):
            if sentence not in known:
                self.constraints.append({"text": sentence, "run": state.id})
        # The first ones set the terms, and the latest amend them.
        del self.constraints[_MOST_CONSTRAINTS // 2 : -_MOST_CONSTRAINTS // 2]

    def take_in(self, step: Step) -> None:
        if step.decision:
            self.plan = step.decision.body.get("explanation", {}).get("plan", self.plan)
        for call in step.calls:
            if call.tool != READER.name:
                self._counts[f"{call.tool} {call.status}"] += 1
                made = f"{clip(call_text(call.tool, call.arguments, 40), 160)} {call.status}"
                (self._reads if only_reads(call) else self._changes).append(made)

    def carried(self) -> Json:
        """For the conversation's next run."""
        done = {"counts": dict(self._counts), "changes": [*self._changes], "reads": [*self._reads]}
        return {"goal": self.goal, **present(constraints=self.constraints, **done)}

    def note(self, room: int, summary: str | None) -> tuple[str, list[str]]:
        """Its text within about `room` tokens, and the constraints for which that was too little.

        What this run's own request says is not repeated, as that is never cut.
        """
        earlier = [one for one in self.constraints if one["run"] != self._run]
        first = [one for one in earlier if one["run"] == self.goal["run"]]
        by_weight = [*first, *reversed(earlier[len(first) :])]
        kept = _fitting((one["text"] for one in by_weight), room * 3 // 5)
        room -= rough_tokens(kept)
        goal = _cut(self.goal["text"], room // 2) if self.goal["run"] != self._run else ""
        counts = [f"{what} ×{times}" for what, times in self._counts.most_common(12)]
        lines = {
            "The first request": dumps(goal) if goal else "",
            "The user's constraints, which still hold unless a later one differs": " ".join(
                dumps(one["text"]) for one in earlier if one["text"] in kept
            ),
            "Done so far": ", ".join(counts),
            "Next plan": _cut(" → ".join(self.plan), room // 4),
        }
        room -= rough_tokens([goal, counts, lines["Next plan"]])
        changes = _fitting(reversed(self._changes), room * 3 // 4)
        reads = _fitting(reversed(self._reads), room - rough_tokens(changes))
        lines["Latest changes"] = "; ".join(reversed(changes))
        lines["Latest reads"] = "; ".join(reversed(reads))
        lines["Summary of what was left out"] = summary or ""
        told = [f"{label}: {text}" for label, text in lines.items() if text]
        lost = [one["text"] for one in earlier if one["text"] not in kept]
        return "\n".join(["Earlier messages were left out. Working memory:", *told]), lost


def _fitting(texts: Iterable[str], room: int) -> list[str]:
    kept = []
    for text in texts:
        if (size := rough_tokens(text) + 1) <= room:
            kept.append(text)
            room -= size
    return kept


def _cut(text: str, room: int) -> str:
    start = within(text, max(room, 16))
    return start if start == text else f"{start}…"


def within(text: str, tokens: int) -> str:
    """As much of the beginning of `text` as takes about so many tokens."""
    data = text[: 4 * tokens].encode(errors="replace")[: 4 * tokens]
    return text[: len(data.decode(errors="ignore"))]
