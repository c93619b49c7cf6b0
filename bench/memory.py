"""Recall on LoCoMo and CMRC 2018, stage by stage, and search over many memories.

Everything goes through `Memory.add` and `Memory.search`. The data's README gives the measures.
"""

import argparse
import gzip
import json
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tellwhy import Memory

CASES = Path(__file__).parent.parent / "tests/cases/recall.json"


class Corpus(NamedTuple):
    scope: str
    turns: list[tuple[str, str]]  # a text and its conversation
    questions: list[tuple[str, set[int]]]  # and the turns that answer each


def records(file: Path) -> Iterator[Any]:
    with gzip.open(file) as lines:
        yield from map(json.loads, lines)


def locomo(data: Path) -> Iterator[Corpus]:
    for sample in records(data / "locomo/locomo10.jsonl.gz"):
        sessions = {k: v for k, v in sample["conversation"].items() if isinstance(v, list)}
        said = [(turn, name) for name, session in sessions.items() for turn in session]
        places = {turn["dia_id"]: at for at, (turn, _) in enumerate(said)}
        turns = [(f"{t['speaker']}: {t['text']} {t.get('blip_caption', '')}", s) for t, s in said]
        questions = [
            (one["question"], {places[turn] for turn in one["evidence"] if turn in places})
            for one in sample["qa"]
            if one["category"] != 5
        ]
        yield Corpus(sample["sample_id"], turns, [one for one in questions if one[1]])


def cmrc(data: Path) -> Iterator[Corpus]:
    turns, questions = [], []
    for passage in records(data / "cmrc2018/passages.jsonl.gz"):
        cut = [s for s in re.findall("[^。！？]+[。！？]?", passage["context_text"]) if s.strip()]
        for one in passage["qas"]:
            holding = (at for at, s in enumerate(cut) if any(str(a) in s for a in one["answers"]))
            questions.append((one["query_text"], {len(turns) + at for at in holding}))
        turns += ((sentence, passage["context_id"]) for sentence in cut)
    yield Corpus("cmrc", turns, questions)


def quality(name: str, corpora: list[Corpus], folder: Path, most: int, only: str) -> None:
    full, words = Memory(folder / "db"), Memory(folder / "db", embedder=None)
    for scope, turns, _ in corpora:
        for at, (text, conversation) in enumerate(turns):
            full.add(text, scope, conversation, {"at": at})
    # A hit's parts tell what the ranking would have been without the later stages.
    stages = {
        "keywords": (words, {"threshold": False, "k": 200}, ["keywords"]),
        "+ vectors": (
            full,
            {"threshold": False, "k": 200, "rerank": False},
            ["keywords", "meaning"],
        ),
        "+ neighbours and speaker": (full, {"threshold": False, "rerank": False}, None),
        "+ threshold": (full, {"rerank": False}, None),
        "+ reranker (the default)": (full, {}, None),
        "without the extra": (words, {}, None),
    }
    asked = [(scope, *one) for scope, _, questions in corpora for one in questions]
    asked = asked[:: -(-len(asked) // most)]
    for stage, (memory, options, parts) in stages.items():
        if only not in stage:
            continue
        scores = []
        for scope, question, answers in asked:
            hits = memory.search(question, scope, **{"k": 10} | options)
            if parts:
                hits.sort(key=lambda hit, parts=parts: -sum(hit.parts.get(p, 0) for p in parts))
            found = answers & {hit.metadata["at"] for hit in hits[: 10 if name == "LoCoMo" else 5]}
            scores.append(len(found) / len(answers) if name == "LoCoMo" else bool(found))
        print(
            f"{name}, {len(asked)} questions, {stage}: {statistics.fmean(scores):.3f}", flush=True
        )


def threshold(folder: Path, scope: str) -> None:
    cases, memory = json.loads(CASES.read_bytes()), Memory(folder / "db")
    ids = [memory.add(one["text"], "facts") for one in cases["memories"]]
    related = [
        id in [hit.id for hit in memory.search(question, "facts")]
        for id, one in zip(ids, cases["memories"], strict=True)
        for question in one["asked"]
    ]
    print(f"Related questions that recall their memory: {sum(related)} of {len(related)}")
    for among in ("facts", scope):
        silent = [not memory.search(question, among) for question in cases["unrelated"]]
        print(f"Unrelated questions that recall nothing in {among}: {sum(silent)} of {len(silent)}")


def fill(db: Path, corpora: list[Corpus], size: int) -> None:
    """Real words in new orders, two thirds English and one third Chinese."""
    chance, memory = random.Random(0), Memory(db)
    english, chinese = ([text for text, _ in corpus.turns] for corpus in (corpora[0], corpora[-1]))
    began = time.perf_counter()
    for number in range(size):
        if number % 3:
            text = " ".join(word for one in chance.sample(english, 2) for word in one.split()[:7])
        else:
            text = "".join(one[:12] for one in chance.sample(chinese, 2))
        memory.add(f"{text} {number}", conversation=str(number // 20))
    print(f"Adding takes {(time.perf_counter() - began) / size * 1000:.1f} ms a memory.")


def time_searches(db: Path, corpora: list[Corpus]) -> None:
    memory = Memory(db)
    questions = [text for corpus in (corpora[0], corpora[-1]) for text, _ in corpus.questions[:30]]
    began = time.perf_counter()
    memory.search(questions[0])
    print(f"The first search, with loading: {time.perf_counter() - began:.1f} s")
    for rerank in (False, True):
        times = []
        for question in questions:
            began = time.perf_counter()
            memory.search(question, k=10, rerank=rerank)
            times.append((time.perf_counter() - began) * 1000)
        print(
            f"rerank={rerank}: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms"
        )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="The folder that holds locomo and cmrc2018.")
    options.add_argument("--most", type=int, default=700, help="Questions of each set; 0, none.")
    options.add_argument("--stage", default="", help="Only the stages with this in their name.")
    options.add_argument("--scale", type=int, default=100_000, help="0 skips the timing.")
    options.add_argument("--search", type=Path, help="Only time searches, in this database.")
    given = options.parse_args()
    english, chinese = [*locomo(given.data)], [*cmrc(given.data)]
    if given.search:
        return time_searches(given.search, english + chinese)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if given.most:
            quality("LoCoMo", english, folder, given.most, given.stage)
            threshold(folder, english[0].scope)
            quality("CMRC", chinese, folder, given.most, given.stage)
        if given.scale:  # searched from a new process, so that its memory is the search's own
            fill(folder / "many", english + chinese, given.scale)
            command = [
                sys.executable,
                "-m",
                "bench.memory",
                given.data,
                "--search",
                folder / "many",
            ]
            subprocess.run(command, check=True)
    return None


if __name__ == "__main__":
    main()
