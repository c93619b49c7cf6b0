"""The viewer in real Chromium."""

from pathlib import Path

from playwright.sync_api import expect
from support.journal import sql
from support.shop import scripted
from support.showcase import clerk, fill

from tellwhy import Tool
from tellwhy.testing import call

HOSTILE = "</script></span><img src=x onerror=\"document.title='ran'\">{{ 7*7 }}"


def opened(page, site, run):
    page.goto(site.address)
    page.goto(f"{site.base}/runs/{run.id}")


def test_clicking_a_value_lights_up_its_source(page, site):
    fill()
    page.goto(site.address)
    assert "token" not in page.url
    page.get_by_role("link", name="Please refund order A-100").last.click()

    page.locator("#step-2").get_by_role("link", name="42.5").click()
    expect(page.locator("#step-1 [data-field=total] mark")).to_have_text("42.5")

    page.locator("#step-2").get_by_role("link", name="A-100").press("Enter")
    expect(page.locator("mark")).to_have_count(1)
    expect(page.locator("#request mark")).to_have_text("A-100")

    page.locator("#ending").get_by_role("link", name="$42.50").click()
    expect(page.locator("#step-1 mark")).to_have_text("42.5")
    page.keyboard.press("Escape")
    expect(page.locator("mark")).to_have_count(0)


def test_a_waiting_call_is_approved_and_the_page_follows_the_run(page, site):
    run = fill()["waiting"]
    page.goto(site.address)
    page.get_by_role("link", name="Approvals").click()
    page.get_by_label("Your name").fill("财务")
    page.get_by_label("Your name").press("Enter")
    assert not sql("SELECT * FROM answers")

    page.get_by_role("button", name="Approve").click()

    expect(page.locator("#ending")).to_contain_text(f"tellwhy resume {run.id}")
    assert sql("SELECT answer, answered_by FROM answers") == [("approved", "财务")]
    clerk("A-300", 128, "已退款 128 元。").resume(run.id)
    expect(page.locator("#ending")).to_contain_text("已退款")
    page.get_by_role("link", name="refunds, step 2").click()
    page.get_by_role("button", name="Step 2 was bad").click()
    expect(page.locator("#step-2 [aria-pressed=true]")).to_have_text("Bad")


def test_the_list_searches_compares_and_shows_new_runs(page, site):
    page.goto(site.address)
    fill()
    expect(page.locator("tbody tr")).to_have_count(5)
    page.get_by_label("Search").fill("茶壶")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)

    page.goto(site.base)
    for row in (2, 4):
        page.get_by_role("checkbox").nth(row).check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_text("They part at step 1")).to_be_visible()

    page.get_by_role("link", name="Failures").click()
    page.get_by_role("link", name="claims success").click()
    expect(page.locator(":target")).to_contain_text("false success")


def test_recorded_text_stays_text_and_fits_a_phone(page, site, provider):
    echo = Tool(
        name="echo", parameters={"properties": {"text": {}}}, function=lambda text: {text: text}
    )
    why = {"reason": HOSTILE, "alternatives": [HOSTILE]}
    run = scripted(call("echo", text=HOSTILE, _why=why), "x" * 500, tools=[echo]).run(HOSTILE)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(site.address)

    for path in (f"/runs/{run.id}", "/", "/overview", "/failures", "/approvals"):
        page.goto(site.base + path)
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    opened(page, site, run)
    page.locator("#step-1 a.value").click()
    expect(page.locator("#request mark")).to_have_text(HOSTILE)


def test_a_source_deep_in_a_huge_result_of_a_long_run_is_on_the_page(page, site):
    text = "filler " * 500_000 + "The code is ZX-9041. " + "filler " * 1000
    read = Tool(
        name="read",
        parameters={"properties": {"n": {}}},
        effect="read",
        function=lambda n: [n, "seen"] if n else text,
    )
    script = [*(call("read", n=n) for n in range(999)), call("read", n="ZX-9041"), "Done."]
    run = scripted(*script, tools=[read], max_steps=1001).run("Go")
    assert len(site.get(f"/runs/{run.id}").content) < 3_000_000
    opened(page, site, run)

    page.get_by_text("1000 reads").click()
    page.locator("#step-1000 a.value").click()

    expect(page.locator("#step-1 mark")).to_have_text("ZX-9041")
    expect(page.locator("#step-1 mark")).to_be_in_viewport()


def test_a_run_is_one_offline_file(page, tellwhy):
    run, asked = fill()["team"], []
    tellwhy("why", run.id, "--html", "--out", "run.html")
    page.on("request", lambda request: asked.append(request.url))
    page.goto(Path("run.html").absolute().as_uri())

    page.locator(".child").get_by_role("link", name="A-100").first.click()

    expect(page.locator("#request mark")).to_have_text("A-100")
    assert [url for url in asked if not url.startswith(("file:", "data:"))] == []
    assert page.locator("form").count() == 0
    assert tellwhy("why", run.id, "--html").stdout == Path("run.html").read_text("utf-8")
