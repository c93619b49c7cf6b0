"""A run's story as plain data: what `why --json` prints, and what `why` puts into words."""

from datetime import datetime

from tellwhy.core.errors import UsageError
from tellwhy.core.jsontext import Json
from tellwhy.core.state import Call, RunState, Step
from tellwhy.core.wording import count

_MEASURES = ("input_tokens", "output_tokens", "cost")
_DECISION_FACTS = ("action", "model", "confidence", "confidence_method", "duration_ms", *_MEASURES)
_EXPLANATION = (
    "reason",
    "reason_method",
    "alternatives",
    "alternatives_method",
    "understanding",
    "plan",
)


def account(state: RunState, step: int | None = None) -> Json:
    """Every key is always present. What was not recorded is null."""
    if step is not None and not 1 <= step <= len(state.steps):
        raise UsageError(
            f"Run {state.id} has {count(len(state.steps), 'step')}, and no step {step}."
        )
    steps = [_step(one) for one in state.steps]
    decided = [one for one in steps if one["action"]]
    elapsed = datetime.fromisoformat(state.last.time) - datetime.fromisoformat(state.start.time)
    return {
        "id": state.id,
        "agent": state.start.facts["agent"],
        "status": state.status,
        "prompt": state.start.body["prompt"],
        "answer": state.answer,
        "cause": state.cause,
        "started_at": state.start.time,
        "duration_ms": round(elapsed.total_seconds() * 1000, 2),
        "explain": state.start.body["manifest"]["explain"],
        "models": list(dict.fromkeys(one["model"] for one in decided)),
        **{name: _total([one[name] for one in decided]) for name in _MEASURES},
        "step_count": len(steps),
        "steps": steps if step is None else [steps[step - 1]],
    }


def _total(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


def _step(step: Step) -> Json:
    facts, body = (step.decision.facts, step.decision.body) if step.decision else ({}, {})
    return {
        "step": step.number,
        **{name: facts.get(name) for name in _DECISION_FACTS},
        **{name: body.get("explanation", {}).get(name) for name in _EXPLANATION},
        "text": body.get("text"),
        "repairs": body.get("repairs", []),
        "failed_requests": [
            {
                "model": e.facts["model"],
                "error": e.body["error"],
                "retry_in": e.facts.get("retry_in"),
            }
            for e in step.failures
        ],
        "calls": [_call(call) for call in step.calls],
        "sent_back": step.notice.body["text"] if step.notice else None,
    }


def _call(call: Call) -> Json:
    checked = call.intent.body if call.intent else {}
    facts, body = (call.result.facts, call.result.body) if call.result else ({}, {})
    return {
        "id": call.id,
        "tool": call.tool,
        "arguments": call.arguments,
        "explanation": call.decided.get("explanation"),  # its own, if the step has several calls
        "sources": checked.get("sources", {}),
        "repairs": call.decided.get("repairs", []) + checked.get("repairs", []),
        "status": call.status,
        "result": body.get("value"),
        "traceback": body.get("traceback"),
        "duration_ms": facts.get("duration_ms"),
    }
