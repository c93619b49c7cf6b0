"""Working memory: the goal, constraints and progress that a model keeps through compaction."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import groupby

from tellwhy.events.context import READER
from tellwhy.events.event import without_empty
from tellwhy.events.state import RunState
from tellwhy.events.steps import Step
from tellwhy.findings.tool_verbs import only_reads
from tellwhy.provenance.normalize import normalize
from tellwhy.text.display import call_text, clip
from tellwhy.text.json_text import Json, dumps, rough_tokens
from tellwhy.text.tokenize import any_of, keywords, sentences

_CONSTRAINTS = """remember | note that | don'?t forget | keep in mind | always | never(?! mind)
    from now on | in (?:the )?future | going forward | every time | call me | (?:i|we) prefer
    (?:i'?m|i am) (?:allergic|an? veg\\w+|intolerant) | i (?:hate|dislike|can'?t (?:eat|stand))
    记住 | 记得 | 别忘 | 牢记 | 以后 | 今后 | 永远 | 总是 | 每次 | 一律 | 叫我 | 过敏
    我(?:更|不)?喜欢 | 我不[吃喝]
    must | mustn'?t | do not | don'?t | cannot | can'?t | should(?:n'?t)? | only | no
    avoid | without | unless | except | at (?:most|least) | (?:more|less|later|earlier) than
    under | within | before | by | limit | budget | deadline | maximum | max | minimum | make sure
    be sure | ensure | keep | use | important | require\\w* | (?:answer|reply|respond|write) in
    必须 | 务必 | 一定 | 不[要能得许准可用] | 别 | 禁止 | 严禁 | 只 | 仅 | 除[非了] | 避免
    至[多少] | 最[多少] | 超过 | 以[内下上] | 之前 | 预算 | 上限 | 截止 | 确保 | 注意 | 重要
    请用"""
_BINDING = any_of(_CONSTRAINTS)

_MOST_CONSTRAINTS = 200
_MOST_CALLS = 50  # changes, and as many reads
_PASSAGE = 1_000  # characters
_LONGEST_GOAL = 4_000  # characters


def statements(text: str) -> list[str]:
    """Return its sentences that ask nothing."""
    found = (text[start:end] for start, end in sentences(text))
    return [one for one in found if not one.rstrip("。").endswith(("?", "？", "吗", "呢"))]


def is_binding(sentence: str) -> bool:
    """Tell whether it may be a constraint.

    This is wide on purpose: a sentence too many costs a few tokens, and one too few a broken
    promise.
    """
    return bool(_BINDING.search(normalize(sentence)))


class WorkingMemory:
    """It goes on from the conversation's earlier runs. Give it this run's steps in turn."""

    def __init__(self, state: RunState) -> None:
        before, prompt = state.history.get("working", {}), state.start.prompt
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
        for sentence in dict.fromkeys(filter(is_binding, statements(prompt))):
            if sentence not in known:
                self.constraints.append({"text": sentence, "run": state.id})
        # The first ones set the terms, and the latest amend them.
        del self.constraints[_MOST_CONSTRAINTS // 2 : -_MOST_CONSTRAINTS // 2]

    def add_step(self, step: Step) -> None:
        if step.decision:
            self.plan = step.decision.explanation.get("plan", self.plan)
        for call in step.calls:
            if call.tool != READER.name:
                self._counts[f"{call.tool} {call.status}"] += 1
                made = f"{clip(call_text(call.tool, call.arguments, 40), 160)} {call.status}"
                (self._reads if only_reads(call) else self._changes).append(made)

    def carried(self) -> Json:
        """Return what the conversation's next run starts from."""
        done = {"counts": dict(self._counts), "changes": [*self._changes], "reads": [*self._reads]}
        return {"goal": self.goal, **without_empty(constraints=self.constraints, **done)}

    def note(self, room: int, summary: str | None) -> tuple[str, list[str]]:
        """Return its text in about `room` tokens, and the constraints that did not fit.

        What this run's own request says is not repeated, as that is never cut.
        """
        earlier = [one for one in self.constraints if one["run"] != self._run]
        first = [one for one in earlier if one["run"] == self.goal["run"]]
        by_weight = [*first, *reversed(earlier[len(first) :])]
        kept = _take_within((one["text"] for one in by_weight), room * 3 // 5)
        room -= rough_tokens(kept)
        goal = _truncate(self.goal["text"], room // 2) if self.goal["run"] != self._run else ""
        counts = [f"{what} ×{times}" for what, times in self._counts.most_common(12)]
        lines = {
            "The first request": dumps(goal) if goal else "",
            "The user's constraints, which still hold unless a later one differs": " ".join(
                dumps(one["text"]) for one in earlier if one["text"] in kept
            ),
            "Done so far": ", ".join(counts),
            "Next plan": _truncate(" → ".join(self.plan), room // 4),
        }
        room -= rough_tokens([goal, counts, lines["Next plan"]])
        changes = _take_within(reversed(self._changes), room * 3 // 4)
        reads = _take_within(reversed(self._reads), room - rough_tokens(changes))
        lines["Latest changes"] = "; ".join(reversed(changes))
        lines["Latest reads"] = "; ".join(reversed(reads))
        lines["Summary of what was left out"] = summary or ""
        filled = [f"{label}: {text}" for label, text in lines.items() if text]
        lost = [one["text"] for one in earlier if one["text"] not in kept]
        return "\n".join(["Earlier messages were left out. Working memory:", *filled]), lost


def within(text: str, tokens: int) -> str:
    """Return as much of the beginning of `text` as takes about so many tokens."""
    data = text[: 4 * tokens].encode(errors="replace")[: 4 * tokens]
    return text[: len(data.decode(errors="ignore"))]


def passages_for(goal: str, text: str, tokens: int) -> str:
    """Fit a text into so many tokens, by leaving out the parts that bear least on a goal."""
    if rough_tokens(text) <= tokens:
        return text
    parts = [text[at : at + _PASSAGE] for at in range(0, len(text), _PASSAGE)]
    wanted = keywords(goal)
    shared = [wanted & keywords(part) for part in parts]
    spread = Counter(word for some in shared for word in some)
    by_worth = sorted(range(len(parts)), key=lambda at: -sum(1 / spread[w] for w in shared[at]))
    kept = set(_take_within((parts[at] for at in by_worth), tokens))
    shown = (part if part in kept else None for part in parts)
    return "".join(part or "\n[…]\n" for part, _ in groupby(shown))


def _take_within(texts: Iterable[str], room: int) -> list[str]:
    kept = []
    for text in texts:
        if (size := rough_tokens(text) + 1) <= room:
            kept.append(text)
            room -= size
    return kept


def _truncate(text: str, room: int) -> str:
    start = within(text, max(room, 16))
    return start if start == text else f"{start}…"
