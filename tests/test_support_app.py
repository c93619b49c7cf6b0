"""The bundled support chat, as a process of its own, over HTTP and in Chromium."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect
from support.journal import sql
from support.processes import until
from support.provider import chat, function
from support.serving import serving

from tellwhy import Journal
from tellwhy.examples.support import shop

LIST = chat(None, function("list_orders", {}))


def cancelling(order_id, amount):
    return [
        chat(None, function("cancel_order", {"order_id": order_id})),
        chat(None, function("refund", {"order_id": order_id, "amount": amount})),
        chat("It is refunded."),
    ]


@pytest.fixture
def address(provider, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("TELLWHY_MODEL", "openai:stand-in")
    environment = os.environ | {"PORT": str(port), "SUPPORT_PASSWORD": "open sesame"}
    command = [sys.executable, "-m", "tellwhy.examples.support"]

    def answers():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}")

    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            until(answers, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def logged_in(address, customer="customer-1"):
    client = httpx2.Client(base_url=address, timeout=60)
    client.post("/login", json={"customer": customer, "password": "open sesame"}).raise_for_status()
    return client


def streamed(client, url, **body):
    with client.stream("POST", url, json=body) as response:
        return [json.loads(line)["text"] for line in response.raise_for_status().iter_lines()]


def last(client):
    return client.get("/messages").json()[-1]


def statuses():
    return [order["status"] for order in shop.orders("customer-1")]


def test_from_a_message_through_confirmation_and_approval_to_the_payment(address, provider):
    customer, stranger = logged_in(address), logged_in(address, "customer-2")
    cancel, refund, done = cancelling("A-300", 128)
    provider.will(LIST, chat("A-300 is pending."), cancel, refund, chat("Not yet."), done)

    pieces = streamed(customer, "/messages", text="Where is my teapot?")
    assert len(pieces) > 1 and "".join(pieces) == "A-300 is pending."
    streamed(customer, "/messages", text="Cancel it.")
    asked = last(customer)["confirm"]
    assert asked["arguments"] == {"order_id": "A-300"} and statuses()[2] == "pending"
    assert stranger.post(f"/confirmations/{asked['id']}", json={"yes": True}).status_code == 404

    streamed(customer, f"/confirmations/{asked['id']}", yes=True)
    (approval,) = Journal().approvals()
    assert customer.post(f"/confirmations/{approval.id}", json={"yes": True}).status_code == 404
    assert "".join(streamed(customer, "/messages", text="Any news?")) == "Not yet."

    with serving("support") as inbox:
        form = {"answer": "approve", "by": "lead", "private_note": "Watch this one."}
        inbox.post(f"/approvals/{approval.id}", data=form)
        until(lambda: "It is refunded." in customer.get("/messages").text)

    assert statuses()[2] == "refunded" and stranger.get("/messages").json() == []
    assert "Watch" not in json.dumps(provider.requests) + customer.get("/messages").text


def test_it_needs_a_login_and_keeps_to_the_customers_own_orders(address, provider):
    wrong = {"customer": "customer-1", "password": "密码"}
    assert httpx2.post(f"{address}/login", json=wrong).status_code == 401
    assert httpx2.post(f"{address}/messages", json={"text": "Hi"}).status_code == 401
    provider.will(LIST, *cancelling("B-100", 900))

    streamed(logged_in(address), "/messages", text="Cancel B-100.")

    assert [one.status for one in Journal().run("last").calls] == ["ok", "blocked", "blocked"]


def test_a_client_that_drops_cancels_nothing(address, provider):
    customer = logged_in(address)
    provider.will(chat("Let me see.", function("list_orders", {})), *[LIST] * 2, chat("Three."))

    with customer.stream("POST", "/messages", json={"text": "My orders?"}) as response:
        next(response.iter_lines())

    until(lambda: last(customer)["status"] != "running")
    assert last(customer)["said"][-1]["text"] == "Three."


def test_in_browsers_from_a_message_through_confirmation_and_approval_to_the_payment(
    address, provider, page
):
    provider.will(LIST, *cancelling("A-300", 128))
    Path("people.yaml").write_text("supervisor: a-token-of-their-own")
    with (
        serving("support", "--tokens", "people.yaml") as site,
        page.context.browser.new_page() as inbox,
    ):
        inbox.goto(f"{site.base}/approvals?token=a-token-of-their-own")
        page.goto(address)
        page.get_by_label("Password").fill("open sesame")
        page.get_by_role("button", name="Log in").click()
        page.get_by_label("Message").fill("请取消订单 A-300")
        page.get_by_role("button", name="Send").click()
        page.get_by_role("button", name="Yes").click()
        expect(page.get_by_role("log")).to_contain_text("A supervisor has been asked.")
        assert statuses()[2] == "cancelled"

        inbox.get_by_role("button", name="Approve").click()

        expect(inbox.locator("#ending")).to_contain_text("The call ran, and succeeded.")
        expect(inbox.locator("#ending pre")).to_contain_text("refunded")
        expect(page.get_by_role("log")).to_contain_text("It is refunded.")
    assert shop.orders("customer-1")[2]["refunded"] == 128
    assert sql("SELECT tool, answered_by, known_by FROM answers ORDER BY answered_at") == [
        ("cancel_order", "customer-1", "typed"),
        ("refund", "supervisor", "token"),
    ]


def test_in_a_browser(address, provider, page):
    provider.will(LIST, *cancelling("A-100", 42.5))
    page.goto(address)
    page.get_by_label("Password").fill("open sesame")
    page.get_by_role("button", name="Log in").click()
    page.get_by_label("Message").fill("Cancel <b>A-100</b>")
    page.get_by_role("button", name="Send").click()

    page.get_by_role("button", name="Yes").click()

    expect(page.get_by_role("log")).to_have_text("Cancel <b>A-100</b>It is refunded.")
    assert statuses()[0] == "refunded"
