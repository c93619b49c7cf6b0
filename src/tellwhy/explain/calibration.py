"""How far a confidence can be trusted, by people's judgements of recorded steps."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from tellwhy.events.state import RunState
from tellwhy.text.json_text import Json

FEWEST_LABELS = 30

_Z = 1.645  # one-sided 95%
_BINS = 5


class _Label(NamedTuple):
    confidence: float
    right: bool
    is_call: bool  # min_confidence holds back calls, never answers


def calibrate(states: Iterable[RunState], error_rate: float) -> Json:
    by_method: dict[str, list[_Label]] = defaultdict(list)
    unplaced = 0
    for state in states:
        for method, label in _labels(state):
            by_method[method].append(label)
        if [step for step, good in state.judgements.items() if not good] == [0]:
            unplaced += 1
    return {
        "error_rate": error_rate,
        "fewest_labels": FEWEST_LABELS,
        "bad_runs_without_a_step": unplaced,
        "methods": [
            _method(name, labels, error_rate) for name, labels in sorted(by_method.items())
        ],
    }


def auroc(scored: Sequence[tuple[float, bool]]) -> float | None:
    """Return how often a true case scores above a false one, ties counting half."""
    counts: dict[float, list[int]] = defaultdict(lambda: [0, 0])
    for score, truth in scored:
        counts[score][truth] += 1
    wins, below = 0.0, 0
    for _, (false, true) in sorted(counts.items()):
        wins, below = wins + true * (below + false / 2), below + false
    pairs = below * (len(scored) - below)
    return wins / pairs if pairs else None


def _labels(state: RunState) -> Iterator[tuple[str, _Label]]:
    """Label steps. A good run vouches for all; a bad run does not say which was wrong."""
    judgements = state.judgements
    for step in state.steps:
        right = judgements.get(step.number, judgements.get(0) or None)
        decision = step.decision
        if right is not None and decision and decision.confidence is not None:
            assert decision.confidence_method
            scores = decision.other_confidence | {decision.confidence_method: decision.confidence}
            for method, confidence in scores.items():
                yield method, _Label(confidence, right, bool(step.calls))


def _method(name: str, labels: list[_Label], error_rate: float) -> Json:
    bins = defaultdict(list)
    for label in labels:
        bins[min(int(label.confidence * _BINS + 1e-9), _BINS - 1)].append(label)
    rows = [
        {
            "from": at / _BINS,
            "to": (at + 1) / _BINS,
            "steps": len(some),
            "confidence": fmean(label.confidence for label in some),
            "right": fmean(label.right for label in some),
        }
        for at, some in sorted(bins.items())
    ]
    enough, calls = len(labels) >= FEWEST_LABELS, [label for label in labels if label.is_call]
    gap = sum(row["steps"] * abs(row["confidence"] - row["right"]) for row in rows) / len(labels)
    return {
        "method": name,
        "labels": len(labels),
        "wrong": sum(not label.right for label in labels),
        "calls": len(calls),
        "calls_needed": max(FEWEST_LABELS, math.ceil(_Z**2 * (1 / error_rate - 1))),
        "bins": rows,
        "auroc": auroc([label[:2] for label in labels]) if enough else None,
        "calibration_error": gap if enough else None,
        "suggestion": _threshold(calls, error_rate),
    }


def _threshold(calls: list[_Label], error_rate: float) -> Json | None:
    """Find the lowest threshold whose calls are wrong no more often than wanted, at 95%."""
    ranked, best, wrong = sorted(calls, reverse=True), None, 0
    for through, label in enumerate(ranked, 1):
        if not label.right:
            wrong += 1
        is_edge = through == len(ranked) or ranked[through].confidence < label.confidence
        if is_edge and through >= FEWEST_LABELS and _upper_bound(wrong, through) <= error_rate:
            best = {
                "min_confidence": label.confidence,
                "through": through,
                "wrong": wrong,
                "asked_share": 1 - through / len(ranked),
            }
    return best


def _upper_bound(wrong: int, total: int) -> float:
    """Return the upper end of Wilson's interval."""
    spread = _Z * math.sqrt(wrong * (total - wrong) / total + _Z**2 / 4)
    return (wrong + _Z**2 / 2 + spread) / (total + _Z**2)
