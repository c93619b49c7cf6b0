"""Workflows written to a file, and the path that a run took."""

import json
from pathlib import Path
from textwrap import dedent

from support.journal import sql
from tellwhy import Workflow

STEPS = '''
import json, time
from pathlib import Path
from tellwhy import Agent, ToolError, tool
from tellwhy.testing import ScriptedModel, call

ERRORS = {
    "busy": ToolError("It is busy.", retryable=True),
    "down": ToolError("It is down."),
    "locked": ToolError("The account is locked.", needs_person=True),
    "bug": KeyError("total"),
    "timeout": TimeoutError("no answer"),
}

def outcome(name, key=""):
    """The next of those that a test has planned, each noted in the ledger."""
    with open("ledger", "a") as ledger:
        print(name, key, file=ledger)
    while Path(f"hold-{name}").exists():
        time.sleep(0.01)
    planned = json.loads(Path("planned").read_text()) if Path("planned").exists() else []
    Path("planned").write_text(json.dumps(planned[1:]))
    found = planned[0] if planned else "fine"
    if isinstance(found, str) and found in ERRORS:
        raise ERRORS[found]
    return found

@tool(effect="read")
def fetch():
    return outcome("fetch")

@tool
def pay(idempotency_key: str, amount: float = 1):
    return outcome("pay", idempotency_key)

@tool(effect="read")
def echo(value):
    return value

script = ScriptedModel([call("fetch"), call("pay", amount=900), "Paid."])
clerk = Agent(name="clerk", model=script, tools=[fetch, pay])
'''


def written(text, file="flow.yaml"):
    Path("steps.py").write_text(STEPS)
    Path(file).write_text(f"uses: steps.py\n{dedent(text).strip()}\n", "utf-8")
    return file


def flow(text, **settings):
    return Workflow.load(written(text), **settings)


def plan(*outcomes):
    Path("planned").write_text(json.dumps(outcomes))


def made():
    lines = Path("ledger").read_text().splitlines() if Path("ledger").exists() else []
    return [line.split()[0] for line in lines]


def path(run):
    rows = sql("SELECT state, via FROM decisions WHERE run_id = ? ORDER BY step", run.id)
    return " ".join(state if via in ("start", "next") else f"{via}:{state}" for state, via in rows)
