import json
import sqlite3
from contextlib import closing

import pytest
from support.governed import ASK_LARGE, governed

from tellwhy import Journal, TellwhyError
from tellwhy.testing import call


def waiting(notify, order_id="A-100"):
    return governed(ASK_LARGE, call("refund", order_id=order_id, amount=900), notify=notify)


def test_a_wait_is_announced_once_with_what_is_needed_to_answer_it(hook):
    agent = waiting(hook.url)

    run = agent.resume(agent.run("Go").id)

    (message,) = hook.received
    assert (message["run_id"], message["arguments"]["amount"]) == (run.id, 900)
    Journal().approve(message["id"], by="finance")
    assert agent.resume(run.id).status == "done" and len(hook.received) == 1


def test_slack_gets_text_that_stays_text_and_fits(hook):
    run = waiting(f"slack:{hook.url}", "<!channel>").run("<" * 9000 + "\ud800")

    texts = [block["text"]["text"] for block in hook.received[0]["blocks"]]
    assert "&lt;!channel&gt;" in texts[1] and "<" not in json.dumps(hook.received)
    assert max(map(len, texts)) <= 3000 and f"tellwhy approve {run.approval.id}" in texts[-1]


def test_a_busy_webhook_is_tried_again(hook):
    hook.statuses = [429, 503]

    waiting(hook.url).run("Go")

    assert len(hook.received) == 3


def test_a_refusing_webhook_harms_no_run_and_its_address_stays_secret(hook, caplog):
    hook.statuses = [404]
    agent = waiting(f"{hook.url}/s3cret")

    run = agent.run("Go")
    assert run.status == "waiting" and "HTTP 404" in caplog.text
    agent.resume(run.id)

    with closing(sqlite3.connect("tellwhy.db")) as journal:
        stored = str(journal.execute("SELECT facts, body FROM events").fetchall())
    assert len(hook.received) == 2 and "s3cret" not in stored + caplog.text


def test_an_address_that_is_no_webhook_is_refused_without_being_shown():
    with pytest.raises(TellwhyError, match=r"^notify is a webhook's") as error:
        waiting("hooks.example/s3cret")
    assert "s3cret" not in str(error.value)
