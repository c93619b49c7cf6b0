"""Approving, and the figures, in real Chromium."""

from datetime import timedelta
from pathlib import Path
from typing import Literal

import pytest
from playwright.sync_api import expect
from support.flows import flow, made, plan, written
from support.governed import app, governed
from support.journal import column, sql
from support.processes import killed_inside
from support.serving import serving
from support.shop import scripted
from support.showcase import clerk, fill

from tellwhy import Journal, ToolError
from tellwhy.testing import call

PAY = call("refund", order_id="A-100", amount=900)
ASK = "- {name: large, tool: refund, then: ask}"
TOKENS = {"lead": "the-token-of-a-lead", "客服": "the-token-of-a-clerk"}


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """One server for most of these, since starting one takes longer than a test."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "people.yaml").write_text("".join(f"{n}: {t}\n" for n, t in TOKENS.items()), "utf-8")
    settings = {"TELLWHY_DB": str(folder / "tellwhy.db"), "TZ": "Asia/Shanghai", "TELLWHY_LANG": ""}
    with serving("--tokens", folder / "people.yaml", LANGUAGE="en", **settings) as client:
        client.db = settings["TELLWHY_DB"]
        yield client


@pytest.fixture
def site(shared_site, monkeypatch):
    monkeypatch.setenv("TELLWHY_DB", shared_site.db)
    yield shared_site
    for table in ("events", "summaries", "tallies", "leases"):
        sql(f"DELETE FROM {table}")


def inbox(page, site, token=TOKENS["lead"]):
    page.goto(f"{site.base}/approvals?token={token}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_an_approver_sees_what_became_of_each_answer(page, site):
    def refund(order_id: str, amount: float):
        raise ToolError("The card has expired.")

    def approved(agent):
        run = agent.run("Refund it.")
        inbox(page, site)
        press(page, "Approve")
        expect(page.locator("[data-outcome=not_yet]")).to_contain_text(f"tellwhy resume {run.id}")
        return run.id

    def fate(sentence):
        page.reload()
        expect(page.locator("#ending")).to_contain_text(sentence)

    governed(ASK, PAY).resume(approved(governed(ASK, PAY)))
    fate("The call ran, and succeeded.")
    expect(page.locator(".answered")).to_contain_text("Approved by lead · known by their own token")
    failing = governed(ASK, PAY, tools=[refund])
    failing.resume(approved(failing))
    fate("The card has expired.")
    Journal().cancel(approved(governed(ASK, PAY)), by="ops")
    fate("The run ended before the call was made.")
    id = approved(governed(ASK, PAY))
    governed("- {tool: refund, then: block, reason: Closed today.}", PAY).resume(id)
    fate("Closed today.")
    id = approved(governed(ASK, PAY))
    governed("- {tool: refund, then: ask, approvers: finance}", PAY).resume(id)
    fate("Its approval no longer counts.")

    inbox(page, site)
    outcomes = [one.get_attribute("data-outcome") for one in page.locator(".answered").all()]
    assert outcomes == ["asked_again", "blocked", "never", "failed", "succeeded"]
    inbox(page, site, TOKENS["客服"])
    expect(page.locator(".answered")).to_have_count(0)
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    expect(page.locator(".asking")).to_contain_text("only these approve: finance")
    press(page, "Deny")
    inbox(page, site, TOKENS["客服"])
    expect(page.locator("[data-outcome=denied]")).to_contain_text("Denied by 客服")


def test_a_server_says_why_it_cannot_carry_a_run_on_and_a_page_when_it_is_gone(page, tellwhy):
    tellwhy("run", app(), "Refund it.", code=3)
    Path("app.py").write_text(Path("app.py").read_text().replace("amount: float", "amount: int"))
    with serving("app.py:agent") as site:
        inbox(page, site, "operator")
        page.get_by_label("Your name").fill("lead")
        press(page, "Approve")

        expect(page.locator(".delay")).to_contain_text("could not")
        expect(page.locator(".delay")).to_contain_text("--accept-changes")
        expect(page.locator(".answered")).to_contain_text("name typed, with the shared token")
    expect(page.get_by_text("the server does not answer")).to_be_visible()


def test_a_double_click_is_one_answer_and_the_loser_of_a_race_is_told_who_won(page, site):
    id = governed(ASK, PAY).run("Refund it.").approval.id
    with page.context.browser.new_page() as loser:
        loser.route("**/pulse*", lambda _: None)  # so that it has not heard
        inbox(loser, site, TOKENS["客服"])
        inbox(page, site)
        sent = []
        # The first click's request arrives, and its reply is overtaken by the second.
        page.route(
            f"**/approvals/{id}",
            lambda route: sent.append(route.fetch(max_redirects=0).status),
            times=1,
        )
        page.get_by_role("button", name="Approve").evaluate(
            "button => { button.click(); setTimeout(() => button.click(), 300) }"
        )

        expect(page.locator(".answered")).to_contain_text("Approved by lead")
        assert sent == [303] and page.get_by_role("alert").count() == 0

        press(loser, "Deny")
        expect(loser.get_by_role("alert")).to_contain_text("lead answered first")
        expect(loser.locator(".answered")).to_contain_text("Not yet carried out")
    assert sql("SELECT answer, answered_by FROM answers") == [("approved", "lead")]


def test_a_stale_page_says_so_and_the_badge_counts_open_requests(page, site):
    first, _ = (governed(ASK, PAY).run("Refund it.").approval for _ in range(2))
    expired = governed(ASK, PAY, approval_expiry=timedelta(microseconds=1)).run("Refund it.")
    inbox(page, site)
    expect(page.locator(".count")).to_have_text("2")
    card = page.locator(f"#request-{first.id}")
    card.get_by_label("Note (optional)").fill("Half a thought")

    Journal().deny(first.id, by="ops")

    expect(page.get_by_text("This page is out of date.")).to_be_visible()
    expect(card.get_by_text("This no longer waits.")).to_be_visible()
    expect(card.get_by_role("button", name="Approve")).to_be_disabled()
    expect(card.get_by_label("Note (optional)")).to_have_value("Half a thought")
    press(page, "Reload")
    expect(page.locator(".count")).to_have_text("1")
    assert column("SELECT count(*) FROM runs WHERE status = 'waiting'") == [3]
    page.goto(f"{site.base}/approvals/{expired.id}-{expired._state.awaited.asked.seq}")
    expect(page.locator("#ending")).to_contain_text("which counts as a denial")


def test_a_killed_write_is_in_the_inbox_and_in_a_readers_too(page, site, tellwhy):
    states = "{a: {tool: fetch, next: b}, b: {tool: pay, next: c}, c: {end: paid}}"
    killed_inside("pay", "run", written(f"start: a\nstates: {states}"), "Go")
    [(id, called_at)] = sql("SELECT run_id, called_at FROM tool_calls WHERE tool = 'pay'")
    assert 'status="ok",tool="fetch"} 1.0' in site.get("/metrics").text

    inbox(page, site)
    expect(page.locator(".count")).to_have_text("1")
    expect(page.locator(".asking")).to_contain_text(Path("ledger").read_text().split()[-1])
    expect(page.locator(".asking")).to_contain_text(called_at)

    tellwhy("resume", id, code=3)
    for status in ("waiting", "cancelled"):
        for path in ("/approvals", f"/runs/{id}"):
            page.goto(f"{site.base}{path}?token=reader")
            expect(page.get_by_role("heading", name="Did pay take effect?")).to_be_visible()
            assert "has been answered" not in page.content() and not page.locator("form").count()
        assert Journal().run(id).status == status
        Journal().cancel(id, by="ops")
    inbox(page, site)
    press(page, "It took effect")
    expect(page.locator("[data-outcome=happened]")).to_be_visible()
    assert made() == ["fetch", "pay"] and not page.locator(".count").count()


def test_fixed_choices_are_buttons(page, site):
    workflow = flow("""
        start: a
        states:
          a: {tool: fetch, next: b}
          b:
            ask: Ship it?
            next: [{when: "result.trim() in ['ship', '发布']", to: c}, {to: a}]
          c: {end: shipped}
    """)
    plan("locked")
    run = workflow.run("Go")
    for choice, boxes in (("Skip", 0), ("发布", 1)):
        inbox(page, site)
        expect(page.get_by_role("textbox")).to_have_count(boxes)
        press(page, choice)
        expect(page.locator("[data-outcome=replied]")).to_be_visible()
        run = workflow.resume(run.id)
    assert run.answer == "shipped"

    def send(speed: Literal["slow", "fast"], insured: bool):
        return [speed, insured]

    agent = scripted(
        call("send", speed="fast", insured=True), "Sent.", tools=[send], policy="default: ask"
    )
    run = agent.run("Send it.")
    inbox(page, site)
    page.get_by_text("Change the arguments").click()
    page.get_by_role("radio", name="slow").check()
    press(page, "Approve")
    expect(page.locator(".answered")).to_contain_text('speed="slow"')
    assert agent.resume(run.id).calls[0].result == ["slow", True]


def test_failures_shows_a_judgements_note(page, site):
    run = clerk("A-100", 42.5, "Paid.").run("Refund A-100.")
    Journal().feedback(run.id, good=False, by="lead", note="It was <b>out</b> of warranty.")
    Journal().feedback(run.id, good=False, by="lead", step=1, note="Withdrawn.")
    Journal().feedback(run.id, good=True, by="lead", step=1)

    page.goto(f"{site.base}/failures?token=operator")
    expect(page.locator(".judgement")).to_have_text(
        "lead found the run bad: “It was <b>out</b> of warranty.”"
    )
    page.goto(f"{site.base}/failures?token=reader")
    assert "warranty" not in page.content()


def test_the_overview_counts_once_marks_changes_and_has_one_time_zone(browser, site):
    def refund(order_id: str, amount: float):
        raise TimeoutError

    for told in ("Be kind.", "Be brief."):
        run = scripted(PAY, tools=[refund], instructions=told).run("Refund it.")
        Journal().resolve(run.approval.id, happened=True, by="ops")
        assert scripted(PAY, tools=[refund], instructions=told).resume(run.id).status == "failed"
        scripted(PAY, "Paid.", tools=[refund], instructions=told).resume(run.id)

    with browser.new_page(timezone_id="America/New_York") as page:
        page.goto(f"{site.base}/overview?token=reader&span=30d")
        expect(page.locator("main")).to_contain_text("100% of 2 runs that ended")
        expect(page.locator("main")).to_contain_text("0% of 2 calls that ran")
        chart = page.locator(".chart").first
        assert "instructions of refunds changed" in chart.locator(".changed").get_attribute("title")
        began = chart.locator(".axis time").inner_text()
        assert began.endswith(" 00:00") and chart.locator(".bar").first.get_attribute(
            "title"
        ).startswith(began)
        expect(page.locator("footer.zone")).to_contain_text("UTC+08:00")


def test_a_browser_gets_its_language_and_can_switch(browser, site):
    fill()
    with browser.new_page(locale="zh-CN", viewport={"width": 360, "height": 700}) as page:
        inbox(page, site)
        expect(page.locator("html")).to_have_attribute("lang", "zh")
        page.get_by_label("备注（选填）").fill("照片属实")
        press(page, "拒绝")
        expect(page.locator(".answered")).to_contain_text("调用被拒绝，没有执行。")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.get_by_role("link", name="EN", exact=True).click()
        page.get_by_role("link", name="Overview").click()
        expect(page.locator("html")).to_have_attribute("lang", "en")
    [told] = column("SELECT result FROM tool_calls WHERE status = 'denied'")
    assert "Denied by lead, so refund did not run." in told
