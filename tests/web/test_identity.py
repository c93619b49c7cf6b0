"""Named tokens, a trusted proxy, and each request's language."""

from pathlib import Path

import httpx2
import pytest
from support.governed import governed, ledger
from support.journal import sql
from support.serving import serving
from support.showcase import fill

from tellwhy import Journal
from tellwhy.testing import call

PAY = call("refund", order_id="A-100", amount=900)
STRICT = "- {tool: refund, then: ask, approvers: [lead, 财务], not_requester: true, verified: true}"
PEOPLE = "lead: the-token-of-a-lead\nclerk: the-token-of-a-clerk\n"
APPROVE = {"answer": "approve", "by": "lead"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_token_names_its_holder_whatever_they_type(database):
    Path("people.yaml").write_text(PEOPLE)
    agent = governed(STRICT, PAY)
    run, own = (agent.run("Refund it.", user={"id": id}) for id in ("u1", "lead"))
    path, lead = f"/approvals/{run.approval.id}", bearer("the-token-of-a-lead")

    with serving("--tokens", "people.yaml") as site:
        for where, headers, complaint in (
            (path, {}, "nothing vouches"),
            (path, bearer("the-token-of-a-clerk"), "clerk is not one"),
            (f"/approvals/{own.approval.id}", lead, "what they requested"),
        ):
            refusal = site.post(where, data=APPROVE, headers=headers)
            assert refusal.status_code == 403 and complaint in refusal.text
        form = APPROVE | {"by": "somebody else", "set amount": "50"}
        sent = [form, form, form | {"set amount": "60"}, APPROVE, form | {"note": "And this."}]
        statuses = [site.post(path, data=one, headers=lead).status_code for one in sent]
        assert statuses == [303, 303, 409, 409, 409]
        assert "Approved by lead" in site.get("/approvals", headers=lead).text
        assert "known by their own token" in site.get(f"/runs/{run.id}").text
        for page in ("/approvals", path):
            seen = site.get(page, headers=bearer("reader")).text
            assert "Approved by somebody" in seen and "A-100" not in seen
        for nothing in ("x", f"{run.id}-99", run.id, "a%00-1"):
            assert site.get(f"/approvals/{nothing}").status_code == 404

        for text in ("# nobody", "lead: [broken"):  # it is withdrawn at once
            Path("people.yaml").write_text(text)
            assert [site.get("/", headers=one).status_code for one in (lead, {})] == [401, 200]

    assert sql("SELECT answered_by, known_by FROM answers") == [("lead", "token")]
    assert "known by their own token" in agent.resume(run.id).why() and ledger() == ["A-100 50"]
    assert agent.replay(run.id) is None


def test_only_the_trusted_proxy_can_name_a_user():
    path = f"/approvals/{governed(STRICT, PAY).run('Refund it.', user={'id': 'u1'}).approval.id}"
    named = {"X-Forwarded-User": "财务".encode()}

    with (
        serving("--user-header", "X-Forwarded-User", "--trusted-proxy", "127.0.0.2") as site,
        httpx2.Client(
            base_url=site.base, transport=httpx2.HTTPTransport(local_address="127.0.0.2")
        ) as proxy,
    ):
        claimed = named | {"X-Forwarded-For": "127.0.0.2", "Origin": site.base}
        assert httpx2.post(site.base + path, data=APPROVE, headers=claimed).status_code == 401
        assert site.post(path, data=APPROVE, headers=claimed).status_code == 403
        assert proxy.get("/").status_code == 401
        twice = [("X-Forwarded-User", "lead"), ("X-Forwarded-User", "clerk")]
        assert proxy.get("/", headers=twice).status_code == 400
        for more in ({}, bearer("the proxy's own"), {"Origin": site.base} | bearer("reader")):
            assert proxy.post(path, data=APPROVE, headers=named | more).status_code == 403
        assert Journal().approvals()

        assert proxy.post(path, data=APPROVE, headers=claimed).status_code == 303

    assert sql("SELECT answered_by, known_by FROM answers") == [("财务", "proxy")]


@pytest.mark.parametrize(
    ("arguments", "people", "complaint"),
    [
        (["--user-header", "X-User"], "", "go together"),
        (["--trusted-proxy", "127.0.0.1"], "", "go together"),
        (["--user-header", "X-User", "--trusted-proxy", "0.0.0.0/0"], "", "every client"),
        (["--user-header", "X-User", "--trusted-proxy", "proxy"], "", "an address or a network"),
        (["--user-header", "X User:", "--trusted-proxy", "::1"], "", "a header's name"),
        (["--tokens", "nowhere.yaml"], "", "Cannot read"),
        (["--tokens", "people.yaml"], "lead: short", "line 1: a token is 16 or more"),
        (
            ["--tokens", "people.yaml"],
            f"{PEOPLE}ops: the-token-of-a-lead",
            "line 3: ops has somebody",
        ),
    ],
)
def test_access_that_cannot_be_meant_is_refused(arguments, people, complaint, tellwhy):
    Path("people.yaml").write_text(people)

    said = tellwhy("serve", "--port", "0", *arguments, code=2).stderr

    assert complaint in " ".join(said.split()) and "the-token-of" not in said


def test_pages_follow_the_language_and_what_programs_read_does_not(site):
    run, chinese = fill()["lied"], {"Accept-Language": "zh-CN,zh;q=0.9,en;q=0.8"}

    for path in ("/metrics", "/runs.csv", "/pulse", f"/runs/{run.id}/calls/c00002001"):
        assert site.get(path, headers=chinese).content == site.get(path).content
    for path in ("/approvals", "/failures", "/overview"):
        page = site.get(path, headers=chinese)
        assert '<html lang="zh">' in page.text and "概览" in page.text
        assert "Accept-Language" in page.headers["vary"]
        assert '<html lang="en">' in site.get(path).text
    assert "令牌" in httpx2.get(site.base, headers=chinese).text
    assert "token" in httpx2.get(f"{site.base}/metrics", headers=chinese).text
