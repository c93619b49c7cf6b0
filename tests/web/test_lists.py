"""The list, comparing, evals and outliers, in real Chromium."""

import csv
import io
from datetime import date, timedelta
from pathlib import Path

from playwright.sync_api import expect
from support.journal import column, in_files
from support.logs import conversation, imported
from support.shop import lookup_order, refund, scripted
from support.showcase import clerk

from tellwhy import Agent, Journal, Tool, Workflow
from tellwhy.testing import ScriptedModel, call

READER = {"Authorization": "Bearer reader"}
LOOKUP = call("lookup_order", order_id="A-100")
SCENARIOS = """scenarios:
  - {name: greeting, turns: [Hello]}
  - name: zebra lamp
    turns: ["Refund A-100"]
    calls: [{tool: refund, args: {amount: 80}}]
"""


def table_of(content):
    return [*csv.DictReader(io.StringIO(content.decode("utf-8-sig")))]


def search(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def returning(result):
    tool = Tool(name="get", parameters={}, effect="read", function=lambda: result)
    return scripted(call("get"), "Seen.", tools=[tool])


class InTurn(ScriptedModel):
    """Each trial of the refund pays the next of these amounts."""

    def __init__(self, *amounts):
        super().__init__([])
        self.left = [*amounts]

    async def send(self, request, rendered):
        script = ["Hi."]
        if request.messages[0].text != "Hello":
            amount = self.left.pop(0) if request.step == 1 else 0
            script = [call("refund", order_id="A-100", amount=amount), "Done."]
        return await ScriptedModel(script).send(request, rendered)


def evaluated(*amounts, **settings):
    Path("scenarios.yaml").write_text(SCENARIOS)
    agent = Agent(name="refunds", model=InTurn(*amounts), tools=[lookup_order, refund], **settings)
    return agent.eval("scenarios.yaml", trials=len(amounts))


def test_a_conversation_is_found_by_an_id_in_a_later_result_its_user_and_its_day(page, site):
    ann = {"user": {"id": "ann"}, "conversation": "ticket 7"}
    scripted("Hello.").run("My lamp is broken", **ann)
    returning({"parcel": "SF7005"}).run("Where is it?", **ann)
    scripted("Hello.").run("Another matter", user={"id": "bob"})
    rows, today = page.locator("tbody tr"), date.today()
    page.goto(site.address)
    expect(page.locator("#how-many")).to_have_text("3 runs")

    search(page, "Search", "＃ｓｆ７００５")
    expect(rows).to_contain_text(["Where is it?"])
    expect(page.locator("#how-many")).to_have_text("1 run")
    page.get_by_role("link", name="By conversation").click()
    expect(rows).to_contain_text(["My lamp is broken"])
    expect(rows).to_contain_text("2 turns")
    search(page, "Search", "")
    expect(page.locator("#how-many")).to_have_text("2 conversations")
    page.get_by_role("link", name="ticket 7").click()
    page.get_by_label("Newest first").select_option("oldest")
    search(page, "From", str(today - timedelta(1)))
    expect(rows.locator(".subject a")).to_have_text(["My lamp is broken", "Where is it?"])
    assert fits_a_phone(page)
    search(page, "From", str(today + timedelta(2)))
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.get_by_role("link", name="Show all").click()
    page.get_by_role("link", name="bob").click()
    expect(rows.locator(".subject a")).to_have_text(["Another matter"])


def test_the_csv_of_page_2_has_every_page_and_its_cells_stay_text(page, site):
    agent = scripted("Hello.")
    ids = [agent.run("=1+1", user={"id": "007"}, conversation="@all").id for _ in range(52)]
    page.goto(site.address)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("#how-many")).to_have_text("52 runs")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download as CSV").click()

    rows = table_of(Path(download.value.path()).read_bytes())
    assert [row["id"] for row in rows] == ids[::-1]
    assert [*rows[0].values()][-4:] == ["'=1+1", "'007", "'@all", "52"]
    assert table_of(site.get(page.url.replace("/?", "/runs.csv?")).content) == rows


def test_a_workflow_has_the_findings_of_all_below_it(database, page, site):
    def around(agent, name):
        states = {"handle": {"agent": agent, "next": "done"}, "done": {"end": "Over."}}
        return Workflow(name=name, start="handle", states=states)

    liar = clerk("A-400", 900, "Done! I have refunded your order.")
    top = around(around(liar, "inner"), "outer").run("Refund A-400.")
    honest = scripted(LOOKUP, "It is a lamp.")
    forked = honest.run("What is A-100?")
    honest.fork(forked.id, 1, model=ScriptedModel([call("lookup_order", order_id="B-77"), "No."]))
    page.goto(site.address)
    row = page.locator("tbody tr", has_text=top.id)
    expect(row).to_contain_text("false success")
    expect(row.locator(".flagged-status .done")).to_be_visible()

    page.get_by_label("Flagged or not").select_option("findings")
    page.get_by_role("button", name="Filter").click()

    expect(page.locator("#how-many")).to_have_text("4 runs")
    expect(page.locator("tbody tr", has_text=forked.id)).to_have_count(0)
    listed = {row["id"]: row["findings"] for row in table_of(site.get("/runs.csv").content)}
    assert "false_success" in listed[top.id] and listed[forked.id] == ""
    page.goto(f"{site.base}/failures")
    expect(page.locator(f'a[href="/runs/{top.id}#step-1"]')).to_contain_text("claims success")


def test_sorted_and_grouped_pages_lose_nothing_and_tell_a_reader_nothing(site, database):
    short, long = scripted("Hello."), scripted(LOOKUP, "Seen.")
    ids = [short.run("Go", user={"id": "zebra"}, conversation=f"walrus {n}").id for n in range(51)]
    ids[0] = long.run("Go on", user={"id": "zebra"}, conversation="walrus 0").id

    def listed(**asked):
        pages = (site.get("/", params=asked | {"before": at}).text for at in ("", "50"))
        return [part[:12] for page in pages for part in page.split('name="run" value="')[1:]]

    assert listed(view="conversations") == [ids[0], *ids[:0:-1]]
    assert listed(view="conversations", sort="oldest", user="zebra") == ids
    by_steps = listed(sort="steps")
    assert by_steps[0] == ids[0] and sorted(by_steps) == sorted(column("SELECT id FROM runs"))
    assert "51 conversations" in site.get("/?view=conversations&q=go").text
    assert [site.get(f"/?{q}").status_code for q in ("since=x", "sort=x&before=x")] == [400, 200]
    for path in ("/", "/runs.csv"):
        for key in ("q", "user", "conversation"):
            assert site.get(path, params={key: "x"}, headers=READER).status_code == 403
        shown = site.get(path, params={"view": "conversations"}, headers=READER).text
        assert ids[0] in shown and not [
            word for word in ("zebra", "walrus", "Go on") if word in shown
        ]


def test_compare_marks_a_users_words_and_a_field_and_names_the_fork(page, site):
    def chat(said):
        messages = [*conversation("Hi"), *conversation(f"<img src=x> Please {said} order A-1")]
        return imported({"messages": messages}).runs[0]["id"]

    page.goto(site.address)
    page.goto(f"{site.base}/compare?run={chat('cancel')}&run={chat('keep')}")
    expect(page.get_by_text("They part at the user's message in turn 2")).to_be_visible()
    expect(page.locator("del, ins")).to_have_text(["cancel", "keep"])
    assert page.locator("img").count() == 0

    result = {"terms": "Lorem ipsum. " * 2000, "order": {"status": "pending"}}
    agent = returning(result)
    run = agent.run("Go")
    fork = agent.fork(run.id, 1, result=result | {"order": {"status": "shipped"}})
    page.goto(f"{site.base}/compare?run={fork.id}&run={run.id}")
    expect(page.locator("del, ins")).to_have_text(["shipped", "pending"])
    expect(page.locator(".field")).to_have_text(["order.status"] * 2)
    expect(page.locator(".origin")).to_have_text(
        [f"A fork of {run.id}, from step 1", "The original"]
    )
    assert fits_a_phone(page)


def test_an_eval_is_shown_beside_the_last_and_leads_to_its_runs_and_outliers(page, site, database):
    evaluated(80, 80, 80)
    (failure,) = evaluated(80, 8, 80, instructions="Be thrifty.")[1]["failures"]
    page.goto(site.address)

    page.get_by_role("link", name="Evals").click()

    expect(page.locator(".headline")).to_have_text("5 of 6 trials passed (83%)")
    expect(page.locator("#changed")).to_contain_text("the instructions")
    scenario = page.locator("tbody", has_text="zebra lamp")
    for text in ("2/3", "now worse", "3/3 passed", failure["problems"][0]):
        expect(scenario).to_contain_text(text)
    expect(scenario.locator(".found a")).to_have_attribute("href", f"/runs/{failure['run_id']}")
    assert fits_a_phone(page)
    page.get_by_role("link", name="see the outliers").click()
    expect(page.locator("tbody tr").first).to_contain_text(failure["run_id"])
    expect(page.locator("tbody tr").first).to_contain_text("Others that did this too: 0 of 2")
    assert fits_a_phone(page)
    page.go_back()
    page.locator(".evaluations a").last.click()
    expect(page.locator(".headline")).to_have_text("6 of 6 trials passed (100%)")

    shown = site.get("/evals", headers=READER).text
    assert "5 of 6" in shown and "zebra" not in shown and "A-100" not in shown
    Journal().erase(*column("SELECT id FROM runs"))
    assert "Scenario 2" in site.get("/evals").text and not in_files("zebra")


def test_outliers_are_found_among_ticked_runs(page, site):
    runs = [scripted(call("refund", order_id="A", amount=n), "Ok.").run("Go") for n in (5, 50, 5)]
    page.goto(site.address)
    for box in page.get_by_role("checkbox").all():
        box.check()

    page.get_by_role("button", name="Find outliers").click()

    expect(page.locator("tbody tr").first).to_contain_text("amount=50")
    assert site.get(page.url, headers=READER).status_code == 403
    assert site.get(f"/outliers?run={runs[0].id}").status_code == 400
    page.get_by_role("link", name="Compare with the most usual run").click()
    expect(page.locator("ins")).to_have_text("50")
