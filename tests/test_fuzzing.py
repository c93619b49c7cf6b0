"""Valid inputs, mutated. Each parser gives a result or a clear refusal, and nothing else.

FUZZ_TIMES=100 tries a hundred times as many.
"""

import asyncio
import base64
import copy
import gzip
import json
import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from pydantic import BaseModel
from support.journal import column, sql
from support.logs import conversation, imported
from support.provider import (
    chat,
    chat_chunks,
    delta,
    function,
    message,
    message_events,
    sse,
    tool_use,
)
from support.shop import scripted

from tellwhy import Agent, Journal, Memory, TellwhyError, Workflow
from tellwhy.cel.builtins import STANDARD
from tellwhy.cel.evaluator import program
from tellwhy.cel.parser import ConditionError, parse
from tellwhy.cel.type_checker import Checker
from tellwhy.cel.values import ANY
from tellwhy.events.model_protocol import ProposedCall
from tellwhy.importers import otlp, otlp_receiver
from tellwhy.importers.importer import MISSHAPEN
from tellwhy.models import inline_tags
from tellwhy.models.logprobs import from_logprobs
from tellwhy.models.openai_chat import assemble
from tellwhy.runtime.parse_reply import read_why
from tellwhy.storage import run_filters, run_lists
from tellwhy.testing import ScriptedModel, call
from tellwhy.text.json_repair import read_json
from tellwhy.text.json_text import dumps
from tellwhy.text.yaml_nodes import read_yaml
from tellwhy.tools.coercion import coerce
from tellwhy.tools.signature import InvalidArguments
from tellwhy.tools.tool import tool
from tellwhy.web.access import Access
from tellwhy.web.markdown import markdown


def fuzzed(examples):
    seeded = settings(
        max_examples=examples * int(os.environ.get("FUZZ_TIMES", "1")),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture],
    )
    return lambda test: seeded(given(random=st.randoms(use_true_random=True))(test))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


TEXTS = ["", " ", "\0", "a\0b", "\ud800", "x\udfff", "²", "٣", "\u2028", "{", "[]", "é" * 300]
TIMES = ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59-23:59", "9999-12-31T23:59:59Z", "1969-01-01"]
NUMBERS = [0, -1, 0.5, 2**63 - 1, 2**63, 10**400, 1e308, float("nan"), float("inf"), "9" * 5000]
ODD = [*TEXTS, *TIMES, *NUMBERS, None, True, [], {}, [None], [{}], {"\0\ud800": 1}, nested(60)]
SIGNS = [
    *"{}[]()\"'`\\,:.-!?*&|#%@<>=\n\t\0 ",
    *["```", "<tool_call>", "</tool_call>", "<think>", "</think>", "${{", "}}", "\ufeff", "\x85"],
    *["\\ud800", '"\\ud800"', '"\\0"', '"\\U00110000"', '"\\UFFFFFFFF"', "&a ", "*a", "? ", "!!"],
    *["%YAML 1.3\n---\n", "---\n", "<<: ", "|9\n", "1e999", "0x" + "f" * 5000, "0" * 5000, "²"],
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(value, random):
    """With a few of its parts replaced, moved or dropped, even inside JSON held in a string."""
    root = [copy.deepcopy(value)]
    spots = list(places(root))
    for owner, key in random.choices(spots, k=1 + random.randrange(3 + len(spots) // 100)):
        with suppress(LookupError, ValueError):
            old, move = owner[key], random.randrange(10)
            if isinstance(old, str) and old[:1] in ("{", "[") and move < 7:
                owner[key] = json.dumps(mutated(json.loads(old), random))
            elif isinstance(old, str) and move < 4:
                owner[key] = old + random.choice(TEXTS) if move else garbled(old, random)
            elif move == 4 and owner is not root:
                del owner[key]
            elif move == 5:
                other, name = random.choice(spots)
                owner[key] = copy.deepcopy(other[name])
            elif move == 6 and isinstance(owner, dict):
                owner[key + random.choice(TEXTS)] = owner.pop(key)
            else:
                owner[key] = copy.deepcopy(random.choice(ODD))
    return root[0]


def garbled(text, random):
    words = re.findall(r"\w+|\W", text) or [""]
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(words))
        word = random.choice(random.choice([SIGNS, words, [""]]))
        words[at] = word * random.choice([1, 1, 1, 1, 2, 70]) + random.choice(["", words[at]])
    return "".join(words)


# Replies


class Line(BaseModel):
    price: float
    parts: list["Line"] = []


def refund(order_id: str, amount: float, lines: list[Line] = (), urgent: bool | None = None):
    return "refunded"


SCHEMA = tool(refund).parameters
WHY = {"reason": "Asked.", "confidence": "80%", "alternatives": ["wait"], "plan": '["pay"]'}
ARGUMENTS = {"order_id": "A-1", "amount": "80.5", "lines": '[{"price": 1, "parts": []}]'}
TAGGED = f"<tool_call>{json.dumps({'name': 'refund', 'arguments': ARGUMENTS})}</tool_call>"
TOKENS = [{"token": token, "logprob": -0.1} for token in re.findall(".{1,9}", TAGGED)]
CHATS = [
    chat("Paying.", function("refund", ARGUMENTS | {"why": WHY}), reasoning_content="Hm.")["json"],
    chat(f"<think>Hm.</think>Use `code`. {TAGGED}")["json"],
    chat('```json\n{"price": 1, "parts": [],}\n```')["json"],
]
for reply in CHATS:
    reply["choices"][0]["logprobs"] = {"content": TOKENS[:2]}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
MESSAGE = message(THOUGHT, "Paying.", tool_use("refund", ARGUMENTS | {"why": WHY}))["json"]


@fuzzed(500)
def test_what_is_read_leniently_can_be_recorded(random):
    value = mutated(ARGUMENTS | {"why": WHY}, random)
    text = random.choice(["{}", "```json\n{}\n```"]).format(random.choice([dumps, repr])(value))
    text = garbled(text, random)
    with suppress(ValueError):
        value = read_json(text)[0]
    dumps([value, read_why(text), read_why(mutated(WHY, random))]).encode()


@fuzzed(500)
def test_arguments_are_converted_or_refused(random):
    if isinstance(arguments := mutated(ARGUMENTS | {"urgent": "1"}, random), dict):
        with suppress(InvalidArguments):
            converted, _ = coerce(arguments, SCHEMA)
            assert coerce(converted, SCHEMA) == (converted, [])


@fuzzed(500)
def test_tags_are_read_from_any_text(random):
    text, shown = garbled(CHATS[1]["choices"][0]["message"]["content"], random), []
    gate = inline_tags.TextGate(shown.append)
    for piece in re.findall(f"(?s).{{1,{random.randint(1, 300)}}}", text):
        gate.feed(piece)
    gate.close()
    kept, _ = inline_tags.take_calls(inline_tags.without_thinking(text))
    assert len(kept) <= len(text) and len("".join(shown)) <= len(text)


def mutated_reply(reply, random):
    kept = {"type": reply["type"]} if "type" in reply else {}  # it names the event in a stream
    changed = mutated(reply, random)
    return (changed if isinstance(changed, dict) else {}) | kept


@fuzzed(40)
def test_any_reply_ends_on_record(provider, random):
    claude, streamed = random.random() < 0.3, random.random() < 0.3
    reply = MESSAGE if claude else random.choice(CHATS)
    if streamed:
        events = list((message_events if claude else chat_chunks)(reply))
        for at in random.sample(range(len(events)), 2):
            events[at] = mutated_reply(events[at], random)
        provider.replies[:] = [sse(events)]
    else:
        provider.replies[:] = [{"status": 200, "json": mutated_reply(reply, random)}]
    model = "anthropic:claude-sonnet-4-5" if claude else "openai:gpt-4o"
    agent = Agent(model=model, tools=[refund], output=random.choice([None, Line]), max_steps=2)
    with suppress(TellwhyError):
        list(agent.stream("Go.")) if streamed else agent.run("Go.")
    run = Journal().run("last")
    assert run.status != "running" and run.why().encode()
    assert not re.search(r"[a-z]Error\b", run._state.cause or "")
    dumps(Journal().stats())
    for view in ("runs", "decisions", "tool_calls"):
        sql(f"SELECT * FROM {view} WHERE {'id' if view == 'runs' else 'run_id'} = '{run.id}'")


# Imports

TRACES = [
    json.loads(file.read_text("utf-8"))
    for file in sorted((Path(__file__).parent / "cases/traces").glob("*.json"))
]
SAID = conversation("Refund A-1.", ("refund", {"order_id": "A-1", "amount": 8}, '{"ok": true}'))
MEASURES = {"model": "gpt-4o", "usage": {"prompt_tokens": 9, "completion_tokens": 1}, "cost": 0.1}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No.", "is_error": True}
DEFINED = {"name": "refund", "description": "Pay.", "parameters": SCHEMA}
LOGS = [
    {
        "id": "one",
        "agent": "refunds",
        "tools": [{"type": "function", "function": DEFINED}],
        "messages": [one | MEASURES | {"timestamp": "2026-03-01T10:00:00Z"} for one in SAID],
    },
    {"request": {"model": "gpt-4o", "messages": SAID}, "response": CHATS[0]},
    {"system": "Be kind.", "messages": [SAID[0], MESSAGE, {"role": "user", "content": [RESULT]}]},
    {"simulations": [{"task_id": 1, "trial": 0, "messages": SAID}]},
    {
        "request": {"input": "Refund A-1.", "instructions": "Be kind."},
        "response": {
            "output": [
                {"type": "function_call", "call_id": "1", "name": "refund", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "Error: no."},
            ]
        },
    },
]


def usable(done):
    assert done.runs or done.problems
    readable([run["id"] for run in done.runs])


def readable(ids):
    journal = Journal()
    for id in ids:
        assert journal.run(id).why().encode()
        journal.check(id)
    dumps(journal.stats())
    for view in ("runs", "decisions", "tool_calls"):
        sql(f"SELECT * FROM {view}")
    assert journal.verify().ok


@pytest.fixture
def afresh(monkeypatch, tmp_path):
    """Hypothesis runs every example in one folder, and each needs its own journal."""
    numbers = iter(range(10**6))

    def move():
        (folder := tmp_path / str(next(numbers))).mkdir()
        monkeypatch.chdir(folder)

    return move


@fuzzed(20)
def test_logs_are_imported_or_named(afresh, random):
    afresh()
    usable(imported("\n".join(json.dumps(mutated(log, random)) for log in LOGS * 4)))


@fuzzed(40)
def test_traces_are_imported_or_named(afresh, random):
    afresh()
    usable(imported(json.dumps(mutated(random.choice(TRACES), random))))


@fuzzed(40)
def test_a_damaged_file_is_imported_or_named(afresh, random):
    afresh()
    text = random.choice([json.dumps(LOGS, indent=1), "\n".join(map(json.dumps, LOGS))])
    data = garbled(text, random).encode(random.choice(["utf-8", "utf-16", "utf-16-be"]))
    data = bytearray(random.choice([bytes, lambda data: gzip.compress(data, mtime=0)])(data))
    data[random.randrange(len(data))] = random.randrange(256)
    usable(imported(bytes(data)))


def protobuf(request):
    def in_base64(match):
        return f'{match[1]}{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    text = re.sub(r'(Id": ")((?:[0-9a-f]{16}){1,2})"', in_base64, json.dumps(request))
    return ParseDict(json.loads(text), TracesData()).SerializeToString()


def spans_in(request):
    return [s for r in request["resourceSpans"] for c in r["scopeSpans"] for s in c["spans"]]


ODD_VALUES = [
    *({"stringValue": text} for text in ["", "\0", "{", "[{}]", "[[]]", "null", "tool", "chat"]),
    *({"doubleValue": number} for number in ["NaN", "Infinity", -1.5, 1e308]),
    *({"intValue": number} for number in [-(2**63), 2**63 - 1, 0]),
    *[{}, {"boolValue": True}, {"bytesValue": "/wA="}, {"arrayValue": {"values": [{}]}}],
    {"kvlistValue": {"values": [{"key": "role"}, {}]}},
]


def retyped(request, random):
    """Still OTLP, but with odd values, times and parents."""
    spans = spans_in(request := copy.deepcopy(request))
    for span in random.choices(spans, k=random.randint(1, 6)):
        if (move := random.randrange(6)) == 0:
            span["parentSpanId"] = random.choice(spans)["spanId"]
        elif move == 1:
            time = random.choice(["startTimeUnixNano", "endTimeUnixNano"])
            span[time] = random.choice([0, 1, 2**63 - 1, 2**63 - 1, 2**64 - 1])
        elif span.get("attributes"):
            random.choice(span["attributes"])["value"] = random.choice(ODD_VALUES)
    return request


@fuzzed(40)
def test_protobuf_is_imported_or_named(afresh, random):
    afresh()
    data = bytearray(protobuf(retyped(random.choice(TRACES), random)))
    data[:0] = len(data).to_bytes(4) * random.randrange(2)
    for _ in range(random.choice([0, 0, 1, 1, 5])):
        at = random.randrange(random.choice([12, len(data)]))
        data[at : at + random.choice([0, 1, 1, 50])] = random.randbytes(random.choice([0, 1, 1, 9]))
    usable(imported(bytes(data), "traces.pb"))


@fuzzed(30)
def test_spans_that_arrive_in_any_batches_add_up_to_the_same_runs(afresh, monkeypatch, random):
    monkeypatch.setattr(otlp_receiver, "ROOT_OVERDUE", timedelta())
    try:
        spans = [*otlp.from_json(random.choice([mutated, retyped])(random.choice(TRACES), random))]
    except (ValueError, *MISSHAPEN):
        return  # the server refuses these, and ids that are not hexadecimal
    spans = [*{s.id: s for s in spans if re.fullmatch("[0-9a-f]+", s.trace + s.id)}.values()]
    shuffled, size = random.sample(spans * 2, len(spans) * 2), random.randint(2, 9)
    outcomes = []
    for batches in [spans], [shuffled[at : at + size] for at in range(0, len(shuffled) + 1, size)]:
        afresh()
        received = otlp_receiver.SpanReceiver(Journal()._store)
        problems = [problem for batch in batches for problem in received.receive(batch)]
        received.sweep()
        readable(ids := column("SELECT id FROM runs ORDER BY id"))
        totals = sql("SELECT * FROM tallies WHERE times != 0 AND hour != '-'")
        outcomes.append(None if problems else (ids, len(totals)))
    assert outcomes[0] == outcomes[1] or None in outcomes


# Conditions, policies and workflows

SCOPE = {"n": 7, "s": "a", "xs": [1, 0.5], "m": {"a": [1]}, "t": datetime(2026, 3, 6, tzinfo=UTC)}
ATOMS = [
    *SCOPE,
    *["0", "-1", "0.5", "1e308", "9" * 308, "0x" + "f" * 300, "null", "true", "[]", "{}", "''"],
    *["'('", "'\\ud800'", "'\\x00'", "'9999999999999h'", "'1h'", "'+99:99'", "'../x'", "'Asia'"],
    *map(repr, TIMES),
]
FORMS = [
    *(f"(@ {sign} @)" for sign in ["==", "<", "in", "+", "-", "*", "/", "%", "&&", "||"]),
    *(f"{name}({given})" for name in filter(str.isidentifier, STANDARD) for given in ["@", "@, @"]),
    *["@[@]", "[@, @]", "{@: @}", "(@ ? @ : @)", "-@", "!@", "(@).a", "has((@).a)", "dyn(@)"] * 3,
    *["(@).map(n, @)", "(@).exists(n, @)", "(@).filter(n, @)", "replace(@, @, @)"] * 2,
]


def expression(random, depth=3):
    if random.randint(0, depth) == 0:
        return random.choice(["{}", "dyn({})"]).format(random.choice(ATOMS))
    return re.sub("@", lambda _: expression(random, depth - 1), random.choice(FORMS))


def value(text):
    Checker(dict.fromkeys(SCOPE, ANY), STANDARD).type_of(tree := parse(text))
    return program(tree, STANDARD)(SCOPE)


@fuzzed(300)
def test_a_condition_has_a_value_or_says_why_not(random):
    for _ in range(10):
        text = expression(random)
        with suppress(ConditionError):
            repr(value(garbled(text, random) if random.random() < 0.3 else text))


POLICY = {
    "default": "allow",
    "mode": "enforce",
    "history": "conversation",
    "let": {"order": "latest('order_id', args.order_id)"},
    "rules": [
        {"when": "order == null", "then": "ask", "approvers": ["a*"], "not_requester": True},
        {"name": "c", "limit": {"sum": "args.amount", "within": "1h", "max": 5}, "then": "confirm"},
        {"name": "a", "tool": ["ref*"], "when": "total('refund.amount') > 5", "then": "ask"},
        {"name": "b", "when": "!called('refund', {'amount': 1})", "then": "block", "reason": "No."},
        {"tool": "refund", "when": "came_from(args.amount, 'refund')", "then": "allow"},
    ],
}
FLOW = {
    "name": "flow",
    "start": "first",
    "escape": "last",
    "on_error": {"retriable": {"retries": 1, "wait": "1ms", "then": "last"}},
    "states": {
        "first": {
            "tool": "refund",
            "with": {"order_id": "${{ input }} and ${{ {'a': '}}'}.a }}", "amount": 1},
            "max_visits": 2,
            "progress": "result",
            "next": [{"when": "visits.first > 0", "to": "last"}, "second"],
        },
        "second": {"prompt": "Say.", "next": {"choose": ["third", "last"], "default": "last"}},
        "third": {
            "parallel": {"a": {"workflow": "inner.yaml"}, "b": {"prompt": "Say."}},
            "keep": "both",
            "next": "last",
            "on_error": "skip",
        },
        "last": {"end": {"said": ["${{ results.first }}", 1.5]}},
    },
    "policy": "policy.yaml",
    "uses": ["steps.py"],
}


def block(value, indent="\n"):
    if value and isinstance(value, dict | list):
        keys = (f"{json.dumps(key)}:" for key in value) if isinstance(value, dict) else None
        pairs = zip(keys, value.values(), strict=True) if keys else (("-", one) for one in value)
        return "".join(f"{indent}{key} {block(one, indent + '  ')}" for key, one in pairs)
    return json.dumps(value)


def written(name, document, random):
    text = garbled(block(document), random) if random.random() < 0.4 else None
    Path(name).write_text(text or block(mutated(document, random)), "utf-8")
    return name


@fuzzed(120)
def test_a_policy_judges_or_is_refused(random):
    with suppress(TellwhyError):
        file = written("policy.yaml", POLICY, random)
        agent = scripted(call("refund", order_id="A", amount=9), "ok", tools=[refund], policy=file)
        assert agent.run("Go.").why().encode()


@pytest.fixture
def beside():
    Path("steps.py").write_text("def refund(order_id: str, amount: float): return 'refunded'")
    Path("policy.yaml").write_text("default: allow")
    Path("inner.yaml").write_text("start: a\nstates: {a: {end: ok}}")


@fuzzed(120)
def test_a_workflow_runs_or_is_refused(beside, random):
    document = copy.deepcopy(FLOW)
    if random.random() < 0.5:
        text = re.sub(r"\b(n|s|xs|m|t)\b(?!')", "input", expression(random, 2))
        document["states"]["first"]["progress"] = text
        document["states"]["last"]["end"] = random.choice(["", "at "]) + f"${{{{ {text} }}}}"
    with suppress(TellwhyError):
        file = written("flow.yaml", document, random)
        flow = Workflow.load(file, model=ScriptedModel(["a"] * 9))
        assert flow.graph().encode() and flow.run("A-1").why().encode()


SCENARIO = {
    "name": "lamp",
    "turns": ["Where is A-1?", "Refund it."],
    "user": {"id": "u1"},
    "results": [{"tool": "refund", "args": {"amount": 9}, "result": {"ok": True}}],
    "calls": [{"tool": "refund", "args": {"amount": 9}}],
    "never": ["refund"],
    "answer": "o[kK]+",
    "approvals": "approve",
}


@fuzzed(120)
def test_scenarios_are_tried_or_refused(random):
    agent = scripted(call("refund", order_id="A", amount=9), "ok", tools=[refund])
    with suppress(TellwhyError):
        results = agent.eval(written("s.yaml", {"scenarios": [SCENARIO]}, random), trials=1)
        assert [one["trials"] for one in results] == [1] * len(results)


@fuzzed(120)
def test_a_file_of_tokens_names_people_or_is_refused(random):
    file = written("people.yaml", {"lead": "a" * 20, "主管": "b" * 20}, random)
    with suppress(TellwhyError):
        assert Access([], Path(file)).holder_of("") is None


# What people write

SAID = [
    "Please remember that my address is now 4 Mill Lane, and I'm no longer a vegan.",
    "我的电话改成 5550199，以后都用顺丰。忘掉我的卡号吧",
    "Forget what I said about my sister's card, it was private.",
    "| a | b |\n|---|---|\n| **1** | [x](javascript:y) <img src=x onerror=y> |\n\n> `c` ![i](u)",
]


@fuzzed(120)
def test_any_message_is_followed_by_memorys_rules(random):
    agent = scripted("Noted.", memory=Memory(embedder=None))
    said = "".join(garbled(random.choice(SAID), random) for _ in range(2))[:9000]

    assert agent.run(f"So {said}", scope=str(random.randrange(4))).why().encode()


@fuzzed(300)
def test_no_reply_becomes_a_tag_that_loads_or_runs_anything(random):
    html = markdown(garbled(random.choice(SAID), random), {})

    assert not re.search(r'<(img|script|iframe)|<[^>]*( on\w+=|href="javascript)', html, re.I)


@fuzzed(60)
def test_any_filter_lists_runs_or_is_refused(database, random):
    if not Journal()._store.exists():
        scripted("Hello.").run("Where is A-1?", conversation="c")
    asked = {"q": "#A-1 茶壶", "user": "u1", "since": "2026-03-01", "sort": "cost", "before": "5 a"}
    asked = {key: garbled(text, random) for key, text in random.sample([*asked.items()], 2)}
    store = Journal()._store
    with suppress(TellwhyError):
        assert len(run_lists.runs(store, asked, among=run_filters.sought(store, asked)[0])[0]) < 2


# Faults that were found. The long inputs each took minutes or more, so they need no clock.


@pytest.mark.parametrize(
    "text",
    ["```" + " " * 10**5 + "x", "```" + "a" * 10**6, '"' + '\\"' * 10**6, f"[0x{'f' * 5000}]"],
    ids=["open fence", "fence's label", "open string", "unwritable number"],
)
def test_what_is_not_json_is_refused_at_any_length(text):
    with pytest.raises(json.JSONDecodeError):
        read_json(text)


def test_a_fence_may_hold_long_runs_of_spaces():
    assert read_json(f"```json\n[1,{' ' * 10**6}2]\n```") == ([1, 2], ["removed a code fence"])


def test_many_tagged_calls_are_all_read():
    text, calls = inline_tags.take_calls('<tool_call>{"name": "f"}</tool_call>' * 30_000 + "Done.")
    assert (text, [one.tool for one in calls]) == ("Done.", ["f"] * 30_000)


def test_long_thinking_is_held_back_from_a_stream():
    shown = []
    gate = inline_tags.TextGate(shown.append)
    for piece in ["<thi", "nk>", *["Hm. " * 5] * 200_000, "</th", "ink>", " Yes", ".", *TAGGED]:
        gate.feed(piece)
    gate.close()
    assert shown == ["Yes", "."]


def test_a_stream_of_very_many_chunks_is_joined():
    async def chunks():
        for piece in ["\ud83d", "\ude00", *["一把茶壶, sent. " * 20] * 50_000]:
            yield delta(content=piece)
        yield delta("stop")

    reply = asyncio.run(assemble(chunks(), inline_tags.TextGate(lambda _: None)))
    assert reply["choices"][0]["message"]["content"] == "😀" + "一把茶壶, sent. " * 10**6


def test_the_least_likely_of_many_values_is_the_confidence():
    numbers = list(range(10_000, 20_000))
    words = ['{"name": "f", "arguments": {"xs": [', *(f"{n}, " for n in numbers)]
    tokens = [{"token": word, "logprob": -1 if word == "19998, " else 0} for word in words]
    found = from_logprobs({"content": tokens}, [ProposedCall("f", {"xs": numbers})])
    assert found["confidence"] == 0.3679


def test_a_value_that_comes_twice_is_scored_in_both_places():
    words = ['{"name": "f", "arguments": {"xs": [{"n": ', "7", '}, {"n": ', "7", "}]}}"]
    tokens = [{"token": word, "logprob": -(at == 3)} for at, word in enumerate(words)]
    found = from_logprobs({"content": tokens}, [ProposedCall("f", {"xs": [{"n": 7}] * 2})])
    assert found["confidence"] == 0.3679


def test_a_tool_name_that_is_no_text_makes_an_invalid_call(provider):
    provider.will(message(tool_use(7, {})))
    assert Agent(model="anthropic:test", tools=[refund]).run("Go.").answer == "done"
    assert sql("SELECT tool, status FROM tool_calls") == [("7", "invalid")]


@pytest.mark.parametrize(("model", "reply"), [("openai:x", chat), ("anthropic:x", message)])
def test_a_reply_too_deep_to_record_fails_the_run(provider, model, reply):
    text = json.dumps(reply("Hi.")["json"] | {"more": "@"})
    provider.will({"status": 200, "text": text.replace('"@"', "[" * 600 + "NaN" + "]" * 600)})
    with suppress(TellwhyError):
        Agent(model=model).run("Go.")
    run = Journal().run("last")
    assert run.status == "failed" and "more than 256 levels" in run.why()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("model", "reply"), [("openai:x", chat), ("anthropic:x", message)])
def test_odd_counts_do_not_spoil_a_reply(provider, model, reply, streamed):
    good = reply("Hi.")["json"]
    events = (chat_chunks if reply is chat else message_events)(good)
    odd = {"usage": ["many"]}
    provider.will(sse(one | odd for one in events) if streamed else reply() | {"json": good | odd})
    list(Agent(model=model).stream("Go.")) if streamed else Agent(model=model).run("Go.")
    assert sql("SELECT answer FROM runs") == [("Hi.",)]


@pytest.mark.parametrize("model", ["openai:x", "anthropic:x"])
def test_a_stream_of_the_wrong_shape_is_asked_for_again(provider, model):
    provider.will(sse([{"type": "content_block_delta", "choices": [7]}]))
    list(Agent(model=model).stream("Go."))
    assert sql("SELECT answer FROM runs") == [("done",)]


def test_nan_in_a_reply_does_not_keep_the_next_request_from_being_sent(provider):
    provider.will(message(THOUGHT | {"more": float("nan")}, tool_use("refund", ARGUMENTS)))
    assert Agent(model="anthropic:test", tools=[refund]).run("Go.").answer == "done"


def test_spans_nested_too_deep_are_refused_before_any_is_held():
    span = otlp.Span("ab", "ab", "", "", 1, 2, None, {"gen_ai.tool.name": nested(400)}, [], None)
    with pytest.raises(ValueError, match="nested more than 100 levels"):
        otlp_receiver.SpanReceiver(Journal()._store).receive([span])


def test_imported_names_fit_their_columns(database):
    said = conversation("Go.", ("re\0fund\ud800", {}, "ok"))
    usable(imported({"agent": "\0", "model": "gpt\0\udfff", "messages": said}))
    assert sql("SELECT DISTINCT model FROM decisions") == [("gpt\ufffd",)]
    assert sql("SELECT agent FROM runs") == [("imported",)]
    assert sql("SELECT tool FROM tool_calls") == [("refund\ufffd",)]


def test_traces_without_spans_are_a_problem():
    (problem,) = imported({"resourceSpans": []}).problems
    assert problem.startswith("runs.jsonl, line 1: no span")


@pytest.mark.parametrize(
    "text",
    ["true" + " == true" * 40, "true" + " in [true]" * 40, "0" * 5000 + "7 == n"],
    ids=["==", "in", "zeros"],
)
def test_long_conditions_hold(text):
    assert value(text) is True


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{[1]: 2}", "a list cannot be a key"),
        ("in(1)", "in does not work on a number"),
        ("duration('9999999999999999h')", "In `duration"),
        ("0x" + "f" * 300, "is too large"),
        ("[2]" + ".map(x, x * x)" * 40, "too large"),
    ],
    ids=range(5),
)
def test_an_impossible_condition_says_why(text, problem):
    with pytest.raises(ConditionError, match=problem):
        value(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('a: 1\nb: "\\UFFFFFFFF"', "line 2: this is not valid YAML"),
        ("%YAML 1.3\n---\na: 1", "line 1: this is not valid YAML"),
        ('a: "\\ud800"', "a holds half a surrogate pair"),
        ('"a\\0": 1', "a key holds a NUL"),
        (f"[&a {'x' * 10_000}{', *a' * 300}]", "over 2,000,000 characters"),
    ],
    ids=range(5),
)
def test_impossible_yaml_is_refused(text, problem):
    with pytest.raises(TellwhyError, match=problem):
        read_yaml(Path("a.yaml"), text, "policy").value()


def test_yaml_joins_an_emoji_that_json_escaped():
    assert read_yaml(Path("a.yaml"), json.dumps(["😀"]), "policy").value() == ["😀"]


def ending(template):
    return Workflow(start="last", states={"last": {"end": template}})


def test_a_template_writes_times_as_text():
    flow = ending(["at ${{ timestamp('2026-03-01') }}", "${{ {'wait': duration('1m30s')} }}"])
    assert flow.run("Go.").answer == ["at 2026-03-01T00:00:00Z", {"wait": "90s"}]


def test_a_template_with_an_open_quote_is_refused_at_any_length():
    with pytest.raises(TellwhyError, match="is not closed"):
        ending('${{ "' + '\\"' * 300_000)


def test_a_workflow_of_the_most_states_loads():
    states = {f"s{n}": {"ask": "Go on?", "next": f"s{n + 1}"} for n in range(1999)}
    flow = Workflow(start="s0", states=states | {"s1999": {"end": "ok"}})
    assert "s1998 --> s1999" in flow.graph()


def test_workflow_files_are_read_once_and_nest_20_deep():
    for level in range(1, 22):
        states = {
            "a": {"workflow": f"a{level - 1}.yaml", "next": "b"},
            "b": {"workflow": f"b{level - 1}.yaml", "next": "c"},
        }
        start, states = ("a", states) if level > 1 else ("c", {})
        for side in "ab":
            flow = {"start": start, "states": states | {"c": {"end": "ok"}}}
            Path(f"{side}{level}.yaml").write_text(block(flow))
    assert Workflow.load("a20.yaml").name == "a20"
    with pytest.raises(TellwhyError, match="nest at most 20 deep"):
        Workflow.load("a21.yaml")
