"""A tool gets the values that were approved, and the whole of an iterable on each attempt."""

import os
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from support.governed import governed, policy
from support.journal import errors
from typing_extensions import TypedDict

from tellwhy import Agent, Journal, ToolError, tool
from tellwhy.testing import ScriptedModel, call, outcomes
from tellwhy.tools.arguments import as_plain


class Mail(BaseModel):
    model_config = ConfigDict(frozen=True)
    to: str
    id: UUID = Field(default_factory=uuid4, alias="mailId")
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


@dataclass(frozen=True)
class Batch:
    mails: list[Mail]
    id: str = field(default_factory=lambda: uuid4().hex)
    serial: UUID = field(default_factory=uuid4, init=False)


class Labelled(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    label: str = ""

    @model_validator(mode="after")
    def _label(self):
        self.label = f"mail-{self.id}"
        return self


class Entry(TypedDict):
    id: Annotated[UUID, Field(default_factory=uuid4)]


class Loose(BaseModel):
    meta: dict[str, Any] = Field(default_factory=lambda: {"at": datetime.now(UTC)})
    handle: Any = Field(default_factory=object)


TWO = [{"to": "ann@example.org"}, {"to": "bob@example.org"}]


def taking(annotation, got, **options):
    def use(value):
        got.append(value)

    use.__annotations__ = {"value": annotation}
    return tool(use, **options)


def approved(agent):
    run = agent.run("Go")
    asked = Journal().approvals()[0]
    Journal().approve(asked.id, by="finance")
    return asked.received, agent.resume(run.id)


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize(
    ("annotation", "arguments"),
    [
        (Mail, {"value": TWO[0]}),
        (dict[str, tuple[Mail, ...]], {"value": {"a": TWO}}),
        (Batch, {"value": {"mails": TWO}}),
        (frozenset[Mail], {"value": TWO}),
        (Iterable[Mail], {"value": TWO}),
        (list[Labelled], {"value": [{}, {}]}),
        (Entry, {"value": {}}),
        (Loose, {"value": {}}),
        (Annotated[UUID, Field(default_factory=uuid4)], {}),
    ],
)
def test_a_tool_gets_the_defaults_that_the_person_saw(annotation, arguments, mask):
    got = []
    tools = [taking(annotation, got)]
    agent = governed("", call("use", **arguments), tools=tools, default="ask", mask=mask)

    seen, run = approved(agent)

    assert run.status == "done"
    assert as_plain(got) == [seen["value"]]
    if annotation not in (list[Labelled], Entry):  # these have to be validated a second time
        assert agent.replay(run.id) is None


def test_approved_defaults_keep_their_types_and_stay_unset():
    got = []

    approved(governed("", call("use", value={}), tools=[taking(Loose, got)], default="ask"))

    assert (type(got[0].meta["at"]), type(got[0].handle)) == (datetime, object)
    assert got[0].model_fields_set == set()


def test_a_changed_rate_beside_a_default_factory_asks_again():
    rates, got = [10], []

    class Payment(BaseModel):
        amount: Annotated[int, AfterValidator(lambda n: n * rates[-1])]
        id: UUID = Field(default_factory=uuid4)

    tools = [taking(list[Payment], got)]
    agent = governed("", call("use", value=[{"amount": 2}]), tools=tools, default="ask")
    run = agent.run("Go")
    Journal().approve(run.approval.id, by="finance")
    rates.append(70)

    assert (agent.resume(run.id).approval.received["value"][0]["amount"], got) == (140, [])


SETS = """
import sys
from pydantic import BaseModel
from tellwhy import Agent, Journal
from tellwhy.testing import ScriptedModel, call

class Grant(BaseModel):
    groups: dict[str, set[frozenset[str]]]

def grant(roles: set[str], more: Grant): ...

names = ["read", "write", "admin", "bill", "audit"]
script = [call("grant", roles=names, more={"groups": {"a": [names, names[:3], names[2:]]}}), "Ok."]
agent = Agent(model=ScriptedModel(script), tools=[grant], policy="policy.yaml")
for asked in Journal().approvals() if sys.argv[1] == "2" else ():
    Journal().approve(asked.id, by="finance")
    sys.exit(print(agent.resume(asked.run_id).status, agent.replay(asked.run_id)))
print(agent.run("Go").status)
"""


def test_one_approval_of_a_set_holds_under_another_hash_seed():
    policy(default="ask")
    Path("app.py").write_text(SETS)

    printed = [
        subprocess.check_output(
            [sys.executable, "app.py", seed], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]

    assert printed == ["waiting\n", "done None\n"]


class Kept(BaseModel):
    ids: Iterable[int]


@pytest.mark.parametrize("rules", [None, "- {when: size(args) == 0, then: block}"])
@pytest.mark.parametrize(
    ("annotation", "value", "read"),
    [
        (Iterable[int], [1, 2], list),
        (Generator[int, None, None], [1, 2], lambda ids: [next(ids), next(ids)]),
        (list[Iterator[int]] | None, [[1, 2]], lambda rows: [next(rows[0]), next(rows[0])]),
        (Iterable[Iterable[int]], [[1], [2]], lambda rows: [n for row in rows for n in row]),
        (dict[str, list[Kept]], {"a": [{"ids": [1, 2]}]}, lambda kept: [*kept["a"][0].ids]),
    ],
)
def test_every_attempt_gets_the_whole_of_an_iterable(annotation, value, read, rules):
    got = []

    def spare(value: annotation):
        got.append(read(value))

    @tool(effect="read", retries=1, fallback=spare)
    def keep(value: annotation):
        spare(value)
        raise ToolError("Busy.", retryable=True)

    model = ScriptedModel([call("keep", value=value), "Ok."])
    Agent(model=model, tools=[keep], policy=rules and policy(rules)).run("Go")

    assert got == [[1, 2]] * 3


def test_a_policy_judges_the_items_of_an_iterable_and_a_bad_one_stops_the_call():
    got = []
    tools = [taking(Iterable[Annotated[int, Field(gt=0)]], got)]
    calls = call("use", value=[1, 7]), call("use", value=[1, -1])

    run = governed("- {tool: use, when: 7 in args.value, then: block}", *calls, tools=tools).run(
        "Go"
    )

    assert ([status for *_, status in outcomes(run)], got) == (["blocked", "invalid"], [])
    assert "value.1: Input should be greater than 0" in errors()[-1]["message"]


def test_a_reconcile_function_gets_the_id_and_the_items_that_the_tool_got():
    got = []

    def look(mail: Mail, ids: Iterable[int]):
        got.append((mail, [*ids]))
        return True

    @tool(reconcile=look)
    def send(mail: Mail, ids: Iterable[int]):
        look(mail, ids)
        raise TimeoutError

    model = ScriptedModel([call("send", mail=TWO[0], ids=[1, 2]), "Ok."])
    run = Agent(model=model, tools=[send]).run("Go")

    assert (run.status, got) == ("done", [(got[0][0], [1, 2])] * 2)


def test_a_replay_takes_over_an_id_but_shows_a_changed_validator():
    rates = [10]
    paid = Annotated[int, AfterValidator(lambda n: n * rates[-1])]
    tools = [taking(tuple[Mail, paid], [])]
    agent = governed("", call("use", value=[TWO[0], 2]), tools=tools)
    run = agent.run("Go")
    assert agent.replay(run.id) is None

    rates.append(70)

    assert agent.replay(run.id)["what"] == "arguments of use"
