"""A conversation in which each turn has a script of its own."""

import json
from dataclasses import asdict
from textwrap import dedent

from support.governed import refund
from tellwhy import Agent, Journal, ToolError, tool
from tellwhy.gate import conversation
from tellwhy.testing import ScriptedModel, call

ORDERS = {
    "A-1": {"order_id": "A-1", "status": "pending", "total": 450, "mail": "ann@example.com"},
    "A-2": {"order_id": "A-2", "status": "shipped", "total": 80, "mail": "bob@example.com"},
}


@tool(effect="read")
def lookup(order_id: str):
    if order_id not in ORDERS:
        raise ToolError("No such order.")
    return json.dumps({"orders": [ORDERS[order_id]]})


def cancel(order_id: str):
    return ORDERS[order_id] | {"status": "cancelled"}


def mail(to: str):
    return "sent"


def pay(amount, order_id="A-1"):
    return call("refund", order_id=order_id, amount=amount)


class Listening(ScriptedModel):
    """It renders its messages, so that the journal holds real requests."""

    def __init__(self, replies, heard):
        super().__init__(replies)
        self._heard = heard

    def render(self, request):
        said = [asdict(one) | {"size": 0} for one in request.messages]  # which is only a cache
        self._heard.append(json.loads(json.dumps(said)))
        return {"system": request.instructions, "messages": self._heard[-1]}


class Chat:
    def __init__(self, policy=None, *, name="c", user="u1", forgetful=False, **settings):
        """A `forgetful` one keeps nothing in memory between turns, as another process would."""
        self.policy = policy and dedent(policy)
        self.heard, self.runs, self._scripts = [], [], {}
        self._name, self._user, self._forgetful = name, {"id": user}, forgetful
        self._settings = {"tools": [lookup, cancel, refund, mail], **settings}

    def agent(self, script):
        if self._forgetful:
            conversation._in_memory.clear()
        model = Listening(script, self.heard)
        return Agent(name="shop", model=model, policy=self.policy, **self._settings)

    def say(self, text, *calls, reply="Done.", **more):
        script = [*calls, reply]
        run = self.agent(script).run(text, conversation=self._name, user=self._user, **more)
        self._scripts[run.id] = script
        self.runs.append(run)
        return run

    def of(self, run):
        return self.agent(self._scripts[run.id])

    def approve(self, run, **answer):
        Journal().approve(run.approval.id, by="lead", **answer)
        return self.of(run).resume(run.id)

    @property
    def last_heard(self):
        return json.dumps(self.heard[-1], ensure_ascii=False)

    def check_record(self, **backtest):
        """Assert that the journal verifies, each turn replays, and the backtest agrees."""
        assert Journal().verify().ok
        assert [self.of(run).replay(run.id) for run in self.runs] == [None] * len(self.runs)
        assert not self.policy or Journal().backtest(self.policy, **backtest) == []


def verdicts(run):
    return [(one.verdict, one.rule) for one in run.calls]
