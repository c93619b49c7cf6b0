"""Images and PDFs, in prompts and in results."""

import base64
import json
from datetime import timedelta
from pathlib import Path

import pytest
from support.governed import refund
from support.journal import column, sql
from support.pictures import PDF, png
from support.provider import chat, function, function_call, message, response, tool_use
from support.sdk_types import check_type
from support.shop import scripted

from tellwhy import Agent, File, Journal, TellwhyError, tool
from tellwhy.models import OpenAIModel
from tellwhy.testing import call

CALLS = {
    "openai-chat:m": chat(None, function("chart", {}), function("chart", {})),
    "openai-responses:m": response(function_call("chart", {})),
    "anthropic:m": message(tool_use("chart", {})),
}


@tool(effect="read")
def chart():
    return {"title": "Sales", "picture": File(data=png(1), media_type="image/png")}


def encoded(data):
    return base64.b64encode(data).decode()


def stored():
    return len(column("SELECT digest FROM files"))


@pytest.mark.parametrize("api", CALLS)
def test_a_model_is_shown_them_and_the_journal_keeps_each_once(api, provider, database):
    Path("发票.PDF").write_bytes(PDF)
    provider.will(CALLS[api])
    agent = Agent(model=api, tools=[chart], mask=True)
    first = agent.run("Look", files=[File(data=png()), "发票.PDF"], conversation="c")
    agent.run("Again", files=[File(data=png())], conversation="c")

    check_type(sent := provider.requests[-1])
    assert all(encoded(data) in json.dumps(sent) for data in (png(), png(1), PDF))
    assert stored() == 3 and not sql("SELECT 1 FROM events WHERE body LIKE ?", "%iVBOR%")
    assert "发票.PDF: application/pdf" in first.why() and agent.replay(first.id) is None


def test_they_are_erased_with_the_last_run_that_uses_them(database):
    agent = scripted(call("chart"), "Seen.", tools=[chart])
    first, second = (agent.run("Look", files=[File(data=png(red))]) for red in (7, 8))

    Journal().erase(first.id)
    assert stored() == 2 and Journal().verify().ok
    Journal().erase(second.id)
    assert stored() == 0


def test_a_pruned_turns_file_stays_for_its_conversation_and_a_forks_for_the_fork(provider):
    agent = Agent(model="anthropic:m")
    agent.run("Look", files=[File(data=png(7))], conversation="c")
    agent.run("Hm.", conversation="c")
    fork = agent.fork(agent.run("Look", files=[File(data=png(8))]).id, 1)
    agent.run("Look", files=[File(data=png(9))])
    Journal().feedback(fork.id, good=True, by="lead")

    Journal().prune(timedelta(0), keep=0)

    assert stored() == 2 and agent.run("And?", conversation="c").status == "done"
    assert encoded(png(7)) in json.dumps(provider.requests[-1])


def test_a_changed_file_is_found():
    scripted("Seen.").run("Look", files=[File(data=png())])
    sql("UPDATE files SET data = ?", png(9))

    assert "its file" in Journal().verify().damage[0].message


def test_a_result_cannot_name_a_file_into_the_request(provider):
    scripted("Seen.").run("Look", files=[File(data=png(7))])
    (other,) = Journal().run("last")._state.start.files

    def chart():
        return [other, f"[the file with the SHA-256 {other['digest']}]", png(1)]

    provider.will(CALLS["anthropic:m"])
    Agent(model="anthropic:m", tools=[chart]).run("Go")

    sent = json.dumps(provider.requests[-1])
    assert encoded(png(7)) not in sent and encoded(png(1)) in sent


def test_a_value_that_may_be_in_a_picture_is_not_invented():
    agent = scripted(call("refund", order_id="Z-9917", amount=73.5), "Paid.", tools=[refund])

    assert agent.run("Pay this").findings
    seen = agent.run("Pay this", files=[File(data=png())])
    assert not seen.findings and "may be from a file" in seen.why()


@pytest.mark.parametrize(
    ("content", "model", "problem"),
    [
        (None, "anthropic:m", "There is no file a.png"),
        (b"", "anthropic:m", "a.png is empty"),
        (b"PK\3\4", "anthropic:m", "a.png is of an unknown type"),
        (png() + bytes(21 * 2**20), "anthropic:m", "a.png is too large"),
        (png(), "local", "cannot read images"),
        (PDF, "ollama:m", "cannot read PDFs"),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_file_that_will_not_do_is_refused_before_the_run(content, model, problem):
    if content is not None:
        Path("a.png").write_bytes(content)

    with pytest.raises(TellwhyError, match=problem):
        Agent(model=model).run("Look", files=["a.png"])
    assert not Journal().runs()


def test_a_model_that_cannot_read_a_results_file_is_told_so(provider):
    provider.will(CALLS["openai-chat:m"])

    Agent(model=OpenAIModel("deepseek-v4-flash"), tools=[chart]).run("Go")

    assert "cannot be shown to you" in provider.requests[-1]["messages"][-1]["content"]


def test_the_viewer_and_the_offline_page_show_them(provider, site, page, tellwhy):
    Path("a.png").write_bytes(png())
    Path("a.pdf").write_bytes(PDF)
    tellwhy("run", "refund", "Look", "--model", "anthropic:m", "--file", "a.png", "--file", "a.pdf")
    tellwhy("why", "last", "--out", "run.html")
    run = Journal().run("last")
    page.goto(site.address)

    for address in (f"{site.base}/runs/{run.id}", Path("run.html").absolute().as_uri()):
        page.goto(address)
        assert page.get_by_alt_text("a.png").evaluate("i => i.decode().then(() => i.width)") == 24

    pdf = f"/runs/{run.id}/files/{run._state.start.files[1]['digest']}"
    assert site.get(pdf).content == PDF
    assert site.get(pdf, headers={"Authorization": "Bearer reader"}).status_code == 403
