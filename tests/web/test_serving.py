"""Who may see and do what, and that every kind of run has a page."""

import csv
import io
import re
from pathlib import Path

import httpx2
import pytest
from support.flows import flow
from support.governed import ASK_LARGE, governed
from support.journal import column
from support.provider import chat
from support.shop import scripted
from support.showcase import fill

from tellwhy import Agent, Journal, Memory, Tool
from tellwhy.testing import call
from tellwhy.web.run_page import offline_page

pytestmark = pytest.mark.usefixtures("database")

READER = {"Authorization": "Bearer reader"}
TRACES = Path(__file__).parents[1] / "cases/traces"


def pages(runs):
    both = "&".join(f"run={run.id}" for run in [*runs.values()][:2])
    lists = ["/", "/runs.csv", "/approvals", "/failures", "/overview", "/metrics", "/pulse"]
    return [*lists, f"/compare?{both}", *(f"/runs/{run.id}" for run in runs.values())]


def test_every_route_needs_a_token(site):
    for path in [*pages(fill()), "/nothing", "/v1/traces"]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "tellwhy=operator"}):
            for method in ("GET", "POST"):
                assert httpx2.request(method, site.base + path, headers=headers).status_code == 401
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=operator", site.address)
    assert httpx2.get(site.address).status_code == 200


def test_another_site_can_neither_read_nor_approve(site):
    path = f"/approvals/{fill()['waiting'].approval.id}"
    form, cookies = {"answer": "approve", "by": "me"}, httpx2.get(site.address).cookies

    assert site.get("/", headers={"Host": "other.example"}).status_code == 403
    for origin in ("http://other.example", "http://127.0.0.1:1", "null"):
        assert site.post(path, data=form, headers={"Origin": origin}).status_code == 403
    assert httpx2.post(site.base + path, data=form, cookies=cookies).status_code == 403
    assert site.post(path, data=form | {"by": " "}).status_code == 400
    assert Journal().approvals()
    assert [site.post(path, data=form).status_code for _ in range(2)] == [303, 303]


def test_a_reader_sees_what_was_done_and_nothing_that_was_said(site):
    runs = fill()
    said = ("broken", "茶壶", "A-100", "A-101", "desk lamp", "small shop", "total", "R-7781")

    for path in pages(runs):
        page = site.get(path, headers=READER)
        assert page.status_code == 200
        assert path == "/metrics" or not [text for text in said if text in page.text], path
    assert "lookup_order" in page.text
    run = f"/runs/{runs['paid'].id}"
    for path in ("/?q=broken", f"{run}/steps/1/sent", f"{run}/sent", f"{run}/calls/c00001001"):
        assert (site.get(path, headers=READER).status_code, site.get(path).status_code) == (
            403,
            200,
        )
    for path in (f"/approvals/{runs['waiting'].approval.id}", f"{run}/feedback", "/v1/traces"):
        assert (
            site.post(path, headers=READER, data={"answer": "approve", "by": "me"}).status_code
            == 403
        )


def test_runs_of_every_kind_have_a_page(site, provider):
    runs = fill()
    Journal().import_runs(TRACES)
    memory = Memory(embedder=None)
    memory.add("The lamp order is A-100.")
    provider.will(*[chat("It is A-100.")] * 40)
    agent = Agent(model="openai:m", memory=memory, instructions="Be brief.", mask=True)
    run = agent.run("Which is the lamp order? \ud83d\0", conversation="c")
    agent.cause(run.id, 1, budget=20)
    agent.fork(agent.run("And the lamp again?", conversation="c").id, 1)
    scripted([call("nothing"), call("refund", amount="x")]).run("Fail")
    Journal().erase(runs["lied"].id, runs["team"].id)

    for id in column("SELECT id FROM runs"):
        for headers in ({}, READER):
            assert site.get(f"/runs/{id}", headers=headers).status_code == 200, id
    assert all(site.get(path).status_code == 200 for path in pages(runs))
    page = site.get(f"/runs/{run.id}").text
    assert "The lamp order is" in page and "<dt>Cause" in page
    assert "Be brief." in site.get(f"/runs/{run.id}/steps/1/sent").text
    assert site.get("/runs/nothing").status_code == 404


def test_filters_and_paging_lose_and_repeat_nothing(site):
    agent = scripted("Hello.")
    ids = [agent.run(f"Request {number} of 100%").id for number in range(60)]
    waiting = governed(ASK_LARGE, call("refund", order_id="A", amount=900)).run("Go")

    def listed(**asked):
        page = site.get("/", params=asked).text
        following = re.search(r'rel="next" href="[^"]*before=([^"&]+)', page)
        found = re.findall(r'name="run" value="(\w+)"', page)
        return found + (
            listed(**asked | {"before": following[1].replace("%3A", ":")}) if following else []
        )

    assert listed(status="done") == listed(q="REQUEST 100%") == ids[::-1]
    assert listed(status="waiting") == listed(q=waiting.id) == [waiting.id]
    assert listed(q="' OR zz=zz --\0") == listed(agent="other") == []


def test_a_csv_holds_no_formula(site):
    scripted("Hello.").run('=HYPERLINK("x"), 你好')

    [row] = csv.DictReader(io.StringIO(site.get("/runs.csv").content.decode("utf-8-sig")))

    assert row["request"] == '\'=HYPERLINK("x"), 你好'


def test_an_approver_is_warned_of_an_invented_value_inside_an_argument(site):
    def pay(orders: list[str]):
        """Pay for these orders."""

    Path("policy.yaml").write_text("default: ask")
    script = call("pay", orders=["A-100", "A-109"])
    scripted(script, tools=[pay], policy="policy.yaml").run("Pay for A-100")

    page = site.get("/approvals").text

    assert "orders[1]" in page and "one character from A-100, in the request" in page
    assert "orders[0]" not in page


def test_a_condition_in_braces_gives_its_choices_too(site):
    run = flow("""
        start: a
        states:
          a:
            ask: Ship it?
            next: [{when: "${{ result == 'ship' }}", to: b}, {to: a}]
          b: {end: shipped}
    """).run("Go")

    for path in ("/approvals", f"/runs/{run.id}"):
        assert re.findall(r'name="reply" value="(\w+)"', site.get(path).text) == ["ship"]


def test_a_chinese_answer_with_a_linked_id_is_still_markdown():
    run = scripted("**已找到**订单A-100，正在配送。").run("查询A-100")

    page = offline_page(Journal()._store, run.id)

    assert re.search(r'<strong>已找到</strong>订单<a class="value"[^>]*>A-100</a>', page)


def test_an_offline_page_has_the_commands_for_every_open_request():
    run = flow(
        """
        start: a
        states:
          a: {parallel: {first: {tool: pay}, second: {tool: pay}}, next: b}
          b: {end: paid}
        """,
        tools=[Tool(name="pay", parameters={}, function=lambda: "paid")],
        policy="default: ask",
    ).run("Go")

    page = offline_page(Journal()._store, run.id)

    waiting = [one.id for one in Journal().approvals()]
    assert len(waiting) == 2
    assert sorted(re.findall(r"tellwhy approve ([\w-]+)", page)) == sorted(waiting)


def test_a_dead_link_is_explained_in_the_readers_language(site):
    reply = site.get("/runs/nothing?lang=zh", headers={"Accept": "text/html"})

    assert reply.status_code == 404 and "没有运行与该 ID 匹配" in reply.text
