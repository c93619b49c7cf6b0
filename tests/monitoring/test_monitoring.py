"""Metrics as promtool reads them, and traces on their way out and in."""

import gzip
import json
import re
import socket
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from prometheus_client.parser import text_string_to_metric_families
from support.journal import column, sql
from support.needs import program
from support.processes import until
from support.provider import Loopback, chat, respond
from support.serving import serving
from support.shop import scripted
from support.showcase import clerk, fill

from tellwhy import Agent, Journal, Memory, Workflow
from tellwhy.importers import otlp, otlp_receiver
from tellwhy.testing import ScriptedModel, call

DEPLOY = Path(__file__).parents[2] / "deploy"
TRACE = Path(__file__).parents[1] / "cases/traces/pydantic-ai-clean.json"
CALLS = "SELECT step, tool, arguments, status = 'ok' FROM tool_calls WHERE status != 'waiting'"


def promtool(*arguments, given=None):
    command = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(site):
    families = text_string_to_metric_families(site.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def series(site):
    labelled = ((s, ",".join(f'{k}="{v}"' for k, v in s.labels.items())) for s in samples(site))
    return {f"{sample.name}{{{labels}}}": sample.value for sample, labels in labelled}


def total(site, name, **labels):
    named = (one for one in samples(site) if one.name == f"tellwhy_{name}")
    return sum(one.value for one in named if labels.items() <= one.labels.items())


def batches():
    """Each span of a real trace in a request of its own, the earliest first."""
    [resource] = json.loads(TRACE.read_bytes())["resourceSpans"]
    spans = [span for scope in resource["scopeSpans"] for span in scope["spans"]]
    spans.sort(key=lambda span: int(span["startTimeUnixNano"]))
    return [{"resourceSpans": [resource | {"scopeSpans": [{"spans": [one]}]}]} for one in spans]


def test_metrics_agree_with_the_journal_and_promtool_accepts_them(site, provider):
    runs = fill()
    Journal().approve(runs["waiting"].approval.id, by="me")
    assert total(site, "open_runs", status="waiting") == 1
    clerk("A-300", 128, "Paid.").resume(runs["waiting"].id)
    provider.will(chat("Hello."))
    Agent(name='a "b"\n客服', model="openai:gpt-5", memory=Memory(embedder=None)).run("Hi")
    scripted(call("made_up_1")).run("Fail")
    Journal().import_runs(TRACE)
    Journal().erase(runs["paid"].id)

    for name, labels, query in (
        ("runs_total", {"status": "done"}, "count(*) FROM runs WHERE status = 'done'"),
        ("run_duration_seconds_count", {}, "count(*) FROM runs"),
        ("tool_calls_total", {}, "count(*) FROM tool_calls"),
        ("tool_failures_total", {}, "count(*) FROM tool_calls WHERE status = 'error'"),
        ("verdicts_total", {}, "count(verdict) FROM tool_calls"),
        ("step_duration_seconds_count", {}, "count(*) FROM decisions WHERE state IS NOT 'done'"),
        ("tokens_total", {"direction": "input"}, "sum(input_tokens) FROM decisions"),
        ("cost_dollars_total", {}, "sum(cost) FROM decisions"),
        ("memory_recalls_total", {"result": "miss"}, "count(*) FROM recalls"),
        ("findings_total", {}, "count(*) FROM findings"),
    ):
        assert total(site, name, **labels) == pytest.approx(column(f"SELECT {query}")[0]) != 0, name
    assert "made_up" not in site.get("/metrics").text
    promtool("check", "metrics", given=site.get("/metrics").text)


def test_requests_are_counted_by_prompt_and_by_version_of_instructions(site):
    model = ScriptedModel(["Hi."])
    for template in ("Greet", "Greet", "Greet warmly"):
        states = {"say": {"prompt": template, "next": "done"}, "done": {"end": "ok"}}
        Workflow(name="flow", start="say", states=states, model=model).run("Go")
    plain = [
        Agent(name="plain", instructions=instructions, model=model).run("Go")
        for instructions in ("Be brief.", "Be kind.", "Be kind.")
    ]
    for name in ("Ann", "Bo"):
        personal = Agent(name="own", instructions=lambda run: f"Help {run.user}.", model=model)
        personal.run("Go", user={"id": name})

    def by_version(agent):
        named = (one for one in samples(site) if one.name.endswith("by_instructions_total"))
        return {s.labels["instructions"]: s.value for s in named if s.labels["agent"] == agent}

    assert total(site, "requests_total", prompt="flow.say", model="scripted") == 3
    assert total(site, "requests_total", prompt="") == 5
    assert sorted(by_version("flow.say").values()) == [1, 2]
    assert by_version("plain") == Counter(run._state.start.instructions_version for run in plain)
    assert by_version("own") == {"varying": 2}
    promtool("check", "metrics", given=site.get("/metrics").text)


def test_only_an_agents_latest_versions_have_a_series(database, site):
    for number in range(21):
        for _ in range(2):
            Agent(instructions=f"Rule {number}", model=ScriptedModel(["Hi."])).run("Go")
    sql("UPDATE tallies SET hour = '2020' || substr(hour, 5) WHERE hour != ''")
    newest = Agent(instructions="New", model=ScriptedModel(["Hi."])).run("Go")

    series = [one for one in samples(site) if one.name.endswith("by_instructions_total")]

    assert len(series) == 20
    assert newest._state.start.instructions_version in [s.labels["instructions"] for s in series]
    assert total(site, "requests_total") == 43


@pytest.mark.parametrize(("failures", "fires"), [(1, False), (2, True)])
def test_the_alert_fires_when_over_a_tenth_of_a_tools_calls_fail(site, failures, fires):
    def look_up(order):
        scripted(call("lookup_order", order_id=order), "Seen.").run("Look")

    look_up("A-100")
    before = series(site)
    for order in ["A-100"] * (11 - failures) + ["none"] * failures:
        look_up(order)
    values = [
        {"series": k, "values": f"{before.get(k, 0)}x8 {v}x3"} for k, v in series(site).items()
    ]
    alert = {
        "exp_labels": {"agent": "refunds", "tool": "lookup_order", "severity": "warning"},
        "exp_annotations": {
            "summary": "lookup_order of refunds failed in over 10% of its calls in 5 minutes."
        },
    }
    check = {"eval_time": "11m", "alertname": "TellwhyToolFailing", "exp_alerts": [alert] * fires}
    test = {"interval": "1m", "input_series": values, "alert_rule_test": [check]}
    Path("test.yaml").write_text(
        json.dumps({"rule_files": [f"{DEPLOY}/alerts.yaml"], "tests": [test]})
    )

    promtool("check", "rules", DEPLOY / "alerts.yaml")
    promtool("test", "rules", "test.yaml")


def test_a_resumed_failure_is_taken_back_and_prometheus_sees_no_rise(site):
    failed = [scripted().run("Fail") for _ in range(5)]
    before = series(site)
    scripted("Fine.").resume(failed[0].id)
    after = series(site)

    values = [
        {
            "series": key,
            "values": f"{before.get(key, '_')} " * 5 + f"{after.get(key, 'stale')} " * 2,
        }
        for key in before | after
    ]
    expected = {
        'sum(tellwhy_runs_total{status="failed"})': 4,
        "sum(tellwhy_runs_total)": 5,
        'sum(increase(tellwhy_runs_total{status="failed"}[5m]))': 0,
        'sum(increase(tellwhy_runs_total{status="done"}[5m])) > bool 0': 1,
        "sum(resets(tellwhy_run_duration_seconds_bucket[10m]))": 0,
    }
    checks = [
        {"expr": query, "eval_time": "6m", "exp_samples": [{"labels": "{}", "value": value}]}
        for query, value in expected.items()
    ]
    test = {"interval": "1m", "input_series": values, "promql_expr_test": checks}
    Path("test.yaml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", "test.yaml")
    promtool("check", "metrics", given=site.get("/metrics").text)


def test_the_dashboard_asks_for_metrics_that_exist_in_valid_promql(site):
    panels = json.loads((DEPLOY / "grafana.json").read_bytes())["panels"]
    asked = [t["expr"].replace("$__rate_interval", "5m") for p in panels for t in p["targets"]]
    rules = [{"record": f"panel:{at}", "expr": one} for at, one in enumerate(asked)]
    Path("rules.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    offered = site.get("/metrics").text

    promtool("check", "rules", "rules.yaml")
    for name in re.findall(r"tellwhy_\w+", " ".join(asked) + (DEPLOY / "alerts.yaml").read_text()):
        assert f"# TYPE {name.removesuffix('_bucket')} " in offered


def test_an_export_read_back_gives_the_same_calls(tellwhy):
    fill()
    scripted([call("lookup_order", order_id="A-100")] * 2, "Seen.").run("Twice")

    tellwhy("export", "--to", "runs.pb", "--content")
    tellwhy("import", "runs.pb", "--db", "other.db")

    finished = "AND run_id NOT IN (SELECT id FROM runs WHERE status = 'waiting')"
    assert sorted(sql(CALLS, db="other.db")) == sorted(sql(f"{CALLS} {finished}"))
    assert len(sql("SELECT id FROM runs WHERE parent_id IS NOT NULL", db="other.db")) == 1
    assert "exists" in tellwhy("export", "--to", "runs.pb", code=2).stderr


@pytest.mark.parametrize("file", ["runs.pb", "runs.jsonl"])
def test_content_is_exported_only_on_request(tellwhy, file):
    fill()

    tellwhy("export", "--to", file)

    data = Path(file).read_bytes()
    assert b"lookup_order" in data
    assert not [text for text in (b"A-10", b"broken", b"finance", b"small shop") if text in data]


def test_json_lines_have_a_time_and_an_id_for_each_event(tellwhy):
    run = scripted(call("lookup_order", order_id="A-100"), "看到了").run("Look")

    lines = [*map(json.loads, tellwhy("export", run.id, "--content").stdout.splitlines())]

    assert [(one["@timestamp"], one["body"]) for one in lines] == sql(
        "SELECT time, body FROM events"
    )
    assert len({one["id"] for one in lines}) == len(lines)


def test_following_outlasts_a_collector_that_is_down_and_goes_on_where_it_left_off():
    class Collector(Loopback):
        def answer(self, handler):
            data = handler.rfile.read(int(handler.headers["content-length"]))
            heard.append(data)
            respond(handler, 503 if len(heard) == 1 else 200, {}, b"")

    heard = []
    with Collector() as collector:
        for count in (2, 3):
            run = scripted("Hello.").run("Hi")
            command = [sys.executable, "-m", "tellwhy", "export", "--follow", "--to", collector.url]
            mark = column("SELECT value FROM settings")
            with subprocess.Popen(command) as process:
                try:
                    until(
                        lambda m=mark: column("SELECT value FROM settings") not in (m, [""]),
                        process,
                    )
                finally:
                    process.kill()
            assert (len(heard), heard[-1].count(b"invoke_agent refunds")) == (count, 1)
            assert run.id.encode() in heard[-1]


def test_a_dead_collector_is_named_without_its_address(tellwhy):
    scripted("Hello.").run("Hi")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/secret"

        assert "secret" not in tellwhy("export", "--to", url, code=1).stderr


def test_the_stock_exporter_can_send_to_serve(site):
    provider = TracerProvider()
    exporter = OTLPSpanExporter(
        f"{site.base}/v1/traces", headers={"Authorization": "Bearer operator"}
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    span = provider.get_tracer("test").start_as_current_span
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "theirs"}

    with span("invoke_agent", attributes=agent):
        for name in ("first", "second"):
            with span(
                name, attributes={"gen_ai.tool.name": name, "gen_ai.tool.call.arguments": "{}"}
            ):
                assert not sql("SELECT * FROM runs")

    assert sql("SELECT agent, tool FROM runs JOIN tool_calls ON id = run_id ORDER BY step") == [
        ("theirs", "first"),
        ("theirs", "second"),
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_one_trace_in_many_batches_is_one_run_in_any_order(site, order):
    Journal("whole.db").import_runs(TRACE)
    first, *rest = batches()[::order] * 2
    site.post("/v1/traces", json=first)
    receipt = Journal().receipt()

    with serving() as restarted:
        for batch in rest:
            headers = {"Content-Encoding": "gzip", "Content-Type": "application/json"}
            zipped = gzip.compress(json.dumps(batch).encode())
            assert restarted.post("/v1/traces", content=zipped, headers=headers).json() == {}

    for query in (CALLS, "SELECT id, answer FROM runs"):
        assert sql(query) == sql(query, db="whole.db")
    assert (total(site, "runs_total"), total(site, "tool_calls_total")) == (1, len(sql(CALLS)))
    assert Journal().verify(against=receipt)


def test_a_trace_whose_root_never_comes_is_imported_after_a_while(monkeypatch):
    received = otlp_receiver.SpanReceiver(Journal()._store)
    received.receive([span for batch in batches()[1:] for span in otlp.from_json(batch)])
    received.sweep()
    assert not sql(CALLS)

    for name in ("ROOT_OVERDUE", "CLOSED_AFTER"):
        monkeypatch.setattr(otlp_receiver, name, timedelta())
    received.sweep()

    assert sql(CALLS) and not sql("SELECT * FROM spans")
    assert Journal().receipt()["runs"]


def test_a_bad_upload_is_refused(site):
    as_json, as_protobuf = (
        {"Content-Type": f"application/{kind}"} for kind in ("json", "x-protobuf")
    )
    zipped = as_json | {"Content-Encoding": "gzip"}
    spans = b'{"resourceSpans": [{"scopeSpans": [{"spans": [%s]}]}]}'

    for content, headers, status in (
        (b"{", as_json, 400),
        (b"[]", as_json, 400),
        (b"[" * 100_000, as_json, 400),
        (b'{"resourceSpans": "x"}', as_json, 400),
        (spans % b'{"traceId": "\\u0000", "spanId": "ab"}', as_json, 400),
        (spans % b'{"traceId": "ab", "spanId": "ab", "endTimeUnixNano": 1e999}', as_json, 400),
        (b"\n\xff\xff", as_protobuf, 400),
        (b"\x01\x02", as_protobuf, 400),
        (b"{}", zipped, 400),
        (gzip.compress(bytes(50_000_000)), zipped, 413),
        (bytes(17 * 2**20), as_protobuf, 413),
        (b"{}", {"Content-Type": "text/plain"}, 415),
    ):
        assert site.post("/v1/traces", content=content, headers=headers).status_code == status, (
            content[:60]
        )
    assert not sql("SELECT * FROM spans")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--to", "http://[::1"], "address for HTTP"),
        (["--to", "http://127.0.0.1:99999", "--follow"], "address for HTTP"),
        (["--to", "grpc://127.0.0.1:1"], "address for HTTP"),
        (["last", "--since", "1h"], "Name no runs"),
    ],
)
def test_an_export_that_cannot_be_meant_is_refused(options, advice, tellwhy):
    scripted("Hello.").run("Hi")

    assert advice in tellwhy("export", *options, code=2).stderr
