import functools
import socket
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import Base64Bytes, BaseModel, Field
from support.governed import governed
from support.journal import column, errors
from support.shop import scripted

from tellwhy import TellwhyError, Tool, tool
from tellwhy.testing import call

REFUSED = ...


class Colour(Enum):
    RED = "red"


class Line(BaseModel):
    sku: str
    count: int = 1


@dataclass
class Point:
    x: float


def received(made, **arguments):
    """What a tool's function got when a model gave these arguments."""
    got, function = [], made.function
    made.function = lambda **keywords: got.append(function(**keywords))
    scripted(call(made.name, **arguments), "Done.", tools=[made]).run("Go")
    assert column("SELECT status FROM tool_calls") == ["ok" if got else "invalid"]
    return got[0] if got else REFUSED


def test_a_docstring_describes_the_tool_its_arguments_and_its_result():
    @tool
    def refund(order_id: str, amount: Annotated[float, Field(gt=0)] = 1) -> str:
        """Pay money back
        for an order.

        Args:
            order_id: 订单号
        Returns:
            A receipt.
        """
        return order_id

    assert (refund.name, refund.effect, refund.returns) == ("refund", "write", "A receipt.")
    assert " ".join(refund.description.split()) == "Pay money back for an order."
    assert refund.parameters["required"] == ["order_id"]
    assert refund.parameters["properties"] == {
        "order_id": {"type": "string", "description": "订单号"},
        "amount": {"type": "number", "exclusiveMinimum": 0, "default": 1},
    }
    assert refund("A-100") == "A-100"


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (int, "5", 5),
        (int, " －１２ ", -12),
        (int, 5.0, 5),
        (int, 5.5, REFUSED),
        (int, "007", REFUSED),
        (int, "1,000", REFUSED),
        (int, "1.000", REFUSED),
        (int, "1_000", REFUSED),
        (int, True, REFUSED),
        (int, 1e22, REFUSED),
        (float, "49.99", 49.99),
        (float, 80, 80.0),
        (float, 2**53 + 1, REFUSED),
        (float, "0.12345678901234567890", REFUSED),
        (float, "nan", REFUSED),
        (float, float("inf"), REFUSED),
        (str, 48213, "48213"),
        (str, 1.10, REFUSED),
        (str, True, REFUSED),
        (str, None, REFUSED),
        (str, '["a"]', '["a"]'),
        (str, "half \ud83d and \0", "half \ud83d and \0"),
        (bool, "False", False),
        (bool, 1, True),
        (bool, "no", REFUSED),
        (str | None, "null", "null"),
        (int | None, "null", None),
        (int | str, "5", "5"),
        (list[int], '["1", 2]', [1, 2]),
        (list[str], "a, b", REFUSED),
        (list[str], '["a", "b', REFUSED),
        (tuple[str, int], [1, "2"], ("1", 2)),
        (dict[str, float], {"a": "1.5"}, {"a": 1.5}),
        (Literal["celsius", "kelvin"], "Celsius", "celsius"),
        (Literal["celsius", "kelvin"], "celcius", REFUSED),
        (Literal[1, 2], "2", 2),
        (Colour, "red", Colour.RED),
        (date, "2026-03-10", date(2026, 3, 10)),
        (date, "03/10/2026", REFUSED),
        (Decimal, 49.99, Decimal("49.99")),
        (Point, '{"x": "1"}', Point(1.0)),
        (list[Line], [{"sku": 7, "count": "2"}], [Line(sku="7", count=2)]),
        (Line, {"sku": "a", "cuont": 2}, REFUSED),
    ],
    ids=ascii,
)
def test_arguments_are_converted_only_where_nothing_is_lost(kind, given, expected):
    def echo(value):
        return value

    echo.__annotations__ = {"value": kind}
    got = received(tool(echo), value=given)
    assert (got, type(got)) == (expected, type(expected))


def test_every_problem_is_named_to_the_model():
    def pay(order_id: str, amount: Annotated[float, Field(gt=0)]): ...

    assert received(tool(pay), amount=-1, note="x") is REFUSED
    (error,) = errors()
    assert (error["kind"], error["retryable"]) == ("invalid_arguments", False)
    assert all(name in error["message"] for name in ("order_id", "amount", "note"))


def test_parameters_may_have_names_that_pydantic_reserves():
    def odd(schema: str, model_config: int, _hidden: int = 3, copy: int = Field(4, gt=0)):
        return schema, model_config, _hidden, copy

    assert received(tool(odd), schema="a", model_config=2) == ("a", 2, 3, 4)


def test_partials_methods_and_callable_objects_are_tools():
    class Bank:
        def balance(self, account: "str", key: str = "") -> "Unimportable":  # noqa: F821
            return account + key

        async def __call__(self, account: str):
            return account

    fixed = tool(functools.partial(Bank().balance, key="-secret"))
    assert list(fixed.parameters["properties"]) == ["account"]
    step = [call("balance", account="a"), call("Bank", account="b")]
    scripted(step, "Done.", tools=[fixed, Bank()]).run("Go")
    assert column("SELECT result FROM tool_calls") == ["a-secret", "b"]


def variadic(*items: str): ...
def keywords(**options: str): ...
def positional(item: str, /): ...
def opaque(connection: socket.socket): ...
def unresolved(order: "Nowhere"): ...  # noqa: F821
def reserved(_why: str): ...
def method(self, item: str): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (variadic, r"\*items. Name each parameter"),
        (keywords, r"\*\*options. Name each parameter"),
        (positional, "Remove the /"),
        (opaque, "connection: socket.socket. Use a JSON type"),
        (unresolved, "Nowhere.*import it"),
        (reserved, "reserved"),
        (method, r"instance\.method"),
        (generator, "Return the whole result"),
        (lambda: 1, "needs a name"),
    ],
)
def test_an_unsupported_signature_gets_one_line_of_advice(function, advice):
    with pytest.raises(TellwhyError, match=advice) as refusal:
        tool(function)
    assert "\n" not in str(refusal.value)


SCHEMA = {
    "type": "object",
    "properties": {"amount": {"$ref": "#/$defs/money"}, "tags": {"type": ["array", "null"]}},
    "required": ["amount"],
    "$defs": {"money": {"type": "number", "maximum": 100}},
}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"amount": "15", "tags": "[1]"}, {"amount": 15, "tags": [1]}),
        ({"amount": 101}, REFUSED),
        ({}, REFUSED),
        ({"amount": 1, "extra": 1}, REFUSED),
    ],
)
def test_a_tool_from_a_schema_is_converted_and_validated_too(given, expected):
    made = Tool(name="pay", description="Pay.", parameters=SCHEMA, function=lambda **got: got)
    assert received(made, **given) == expected


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"parameters": {"properties": {"a": {"type": "float"}}}}, r"\$.properties.a.type"),
        ({"parameters": {"type": "string"}}, "object"),
        ({"parameters": {"properties": {"b": {}}}}, "unexpected keyword argument 'b'"),
        ({"effect": "delete"}, "read, idempotent or write"),
        ({"timeout": 0}, "positive"),
        ({"name": "two words"}, "one word"),
    ],
)
def test_a_badly_described_tool_is_refused(settings, advice):
    with pytest.raises(TellwhyError, match=advice):
        Tool(**{"name": "pay", "function": lambda a=0: a, **settings})


def test_a_call_with_binary_bytes_can_be_judged_and_approved(tellwhy):
    def upload(name: str, data: Base64Bytes):
        return data.hex()

    rule = "- {name: check, tool: upload, when: args.name == 'a', then: ask}"
    agent = governed(rule, call("upload", name="a", data="/9j/"), tools=[upload])
    waiting = agent.run("Go")
    tellwhy("approve", waiting.approval.id, "--by", "ops")

    assert agent.resume(waiting.id).status == "done"
    assert column("SELECT result FROM tool_calls") == ["ffd8ff"]


def test_reconcile_gets_the_key_that_the_function_got_from_the_model():
    keys = []

    def pay(idempotency_key):
        keys.append(idempotency_key)
        raise TimeoutError

    schema = {"properties": {"idempotency_key": {"type": "string"}}}

    def was_paid(idempotency_key):
        return idempotency_key in keys

    made = Tool(name="pay", parameters=schema, function=pay, reconcile=was_paid)
    agent = scripted(call("pay", idempotency_key="k-1"), "Done.", tools=[made])

    assert (agent.resume(agent.run("Go").id).status, keys) == ("done", ["k-1"])
