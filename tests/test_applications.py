"""The bundled applications, with real files and a real SMTP server."""

import json
from datetime import date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from support.flows import path
from support.outside import OpenMeteo, mail_server
from support.provider import chat, function

from tellwhy import Journal, ToolError
from tellwhy.examples import weather
from tellwhy.examples.minutes.mailing import send_mail
from tellwhy.examples.minutes.office_files import contacts_in, read
from tellwhy.examples.weather.days import read_day
from tellwhy.targets import load

CONTACTS = "姓名,邮箱\n张三,zhang@example.com\n王五,wang1@example.com\n王五,wang2@example.com\n"


@pytest.fixture
def meteo(monkeypatch):
    with OpenMeteo() as server:
        monkeypatch.setenv("TELLWHY_OPEN_METEO", server.url)
        yield server


@pytest.fixture
def mailbox(monkeypatch):
    with mail_server() as (address, mails):
        monkeypatch.setenv("TELLWHY_SMTP", address)
        yield mails


def said(**fields):
    return chat(json.dumps(fields))


def minutes(provider, *owners, contacts=CONTACTS):
    Path("会议 纪要.txt").write_bytes("张三周五前交预算。".encode("gbk"))
    Path("contacts.csv").write_text(contacts, "utf-8")
    provider.will(said(todos=[{"task": "交预算", "owner": o, "deadline": "周五"} for o in owners]))
    agent = load("minutes", "openai:m", "tellwhy.db")
    return agent, agent.run("把会议 纪要.txt里的待办发出去")


def approved(agent, run):
    while run.approval and run.approval.kind == "approval":
        Journal().approve(run.approval.id, by="me")
        run = agent.resume(run.id)
    return run


@pytest.mark.parametrize(
    ("phrases", "day"),
    [
        ("今天|today|Tonight|周三|Wednesday", "2026-12-30"),
        ("明天|明天下午|tomorrow morning|周四|12月31日", "2026-12-31"),
        ("后天|後天|the day after tomorrow|两天后|in 2 days|Friday|这周五|1月1日", "2027-01-01"),
        ("大后天|in three days|周末|this weekend|2027-01-02", "2027-01-02"),
        ("下周一|下个星期一|周一|next Monday|Monday", "2027-01-04"),
        ("下周五|next Friday|Friday next week", "2027-01-08"),
        ("下周日|下礼拜天", "2027-01-10"),
        ("下下周一", "2027-01-11"),
        ("昨天|last Tuesday", "2026-12-29"),
        ("上周二|Tuesday last week", "2026-12-22"),
    ],
)
def test_days_are_read_in_both_languages(phrases, day):
    days = {read_day(phrase, date(2026, 12, 30))[0] for phrase in phrases.split("|")}

    assert days == {date.fromisoformat(day)}


@pytest.mark.parametrize(
    "phrase",
    [
        "",
        "soon",
        "snow",
        "2月30日",
        "a week from tomorrow",
        "十五天后",
        "二十天后",
        "in twenty-one days",
        "eleven days from now",
        "two days from tomorrow",
        "a month from today",
        "下个月的今天",
    ],
)
def test_what_is_no_clear_day_is_refused(phrase):
    with pytest.raises(ToolError, match="not a day"):
        read_day(phrase, date(2026, 12, 30))


def test_tomorrow_is_that_of_the_place(meteo):
    east, west = (
        weather.resolve_date(name, "明天")["date"] for name in ("Kiritimati", "Pago Pago")
    )

    assert east > west


def test_the_weather_is_that_of_the_capital_and_not_of_a_village(meteo, provider, tellwhy):
    day = str(datetime.now(ZoneInfo("Asia/Shanghai")).date() + timedelta(1))
    provider.will(
        chat(None, function("resolve_date", {"place": "北京市", "phrase": "明天"})),
        chat(None, function("get_forecast", {"place": "北京", "day": day})),
    )

    tellwhy("run", "weather", "北京明天天气怎么样", "--model", "openai:m")

    forecast = json.loads(provider.requests[-1]["messages"][-1]["content"])
    assert (forecast["high_celsius"], forecast["sky"], forecast["date"]) == (1, "rain", day)
    assert meteo.asked[-1]["latitude"] == "39.9"


def test_places_and_days_that_have_no_forecast_are_errors(meteo):
    assert weather.find("Paris, Texas")["country"] == "United States"
    with pytest.raises(ToolError, match="No place"):
        weather.find("Atlantis")
    with pytest.raises(ToolError, match="no forecast"):
        weather.get_forecast("Paris", date.today() + timedelta(30))


def test_minutes_are_mailed_only_after_approval(provider, mailbox):
    agent, run = minutes(provider, "张三", "张 三")
    assert "张三周五前交预算" in provider.requests[0]["messages"][-1]["content"]
    assert (run.approval.tool, mailbox) == ("send_mail", [])

    run = approved(agent, run)

    [(recipients, mail)] = mailbox
    assert (recipients, mail["Subject"]) == (["zhang@example.com"], "会议待办")
    assert mail.get_content().count("交预算（截止：周五）") == 2
    assert (run.answer, run.findings) == ("zhang@example.com: sent", [])


@pytest.mark.parametrize(
    ("owner", "reply", "recipients"),
    [
        ("王五", "2", ["wang2@example.com"]),
        ("小张", "张三", ["zhang@example.com"]),
        ("赵六", "zhao@example.com", ["zhao@example.com"]),
        ("", "跳过", []),
    ],
)
def test_a_name_in_doubt_is_asked_about(provider, mailbox, owner, reply, recipients):
    agent, run = minutes(provider, owner)
    assert run.approval.kind == "question"
    for unclear in ("王五", "a@example.com\nBcc: b@example.com"):
        assert agent.resume(run.id, reply=unclear).approval.kind == "question"

    assert approved(agent, agent.resume(run.id, reply=reply)).status == "done"
    assert [to for (to,), _ in mailbox] == recipients


def test_a_denied_or_refused_mail_is_reported_and_the_others_go_out(provider, mailbox):
    contacts = "name,email\nA,a@example.com\nB,gone@example.com\nC,c@example.com"
    agent, run = minutes(provider, "A", "B", "C", contacts=contacts)
    Journal().deny(run.approval.id, by="me")

    run = approved(agent, agent.resume(run.id))

    assert ["not sent" in line for line in run.answer.splitlines()] == [True, True, False]
    assert [recipients for recipients, _ in mailbox] == [["c@example.com"]]


def test_somebody_whose_to_do_the_model_missed_is_named(provider):
    _, run = minutes(provider)

    assert "with no to-do found: 张三" in run.answer


def test_with_no_server_a_mail_is_saved(provider):
    run = approved(*minutes(provider, "张三"))

    [file] = Path("outbox").glob("*.eml")
    assert b"To: zhang@example.com\r\n" in file.read_bytes()
    assert "not sent" in run.answer


@pytest.mark.parametrize(
    "subject", ["a\r\nBcc: b@example.com", "=?utf-8?q?a=0ABcc:_b@example.com?="]
)
def test_no_text_adds_a_header(mailbox, subject):
    send_mail("a@example.com", subject, "Bcc: c@example.com\n.\nQUIT", "key")

    [(recipients, mail)] = mailbox
    assert (recipients, mail["Bcc"]) == (["a@example.com"], None)
    with pytest.raises(ToolError):
        send_mail("a@example.com\n", "Hi", "Hi", "key")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header", ["姓名,邮箱", "sep=;\n通讯录,\n\n NAME ,E-Mail"])
def test_contacts_read_the_same_however_they_were_saved(encoding, separator, header):
    text = CONTACTS.replace("姓名,邮箱", header).replace("\n张", "\n,\n张").replace(",", separator)
    Path("saved.csv").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    assert contacts_in(Path("saved.csv")) == [tuple(r.split(",")) for r in CONTACTS.split()[1:]]


def test_western_accents_are_not_taken_for_chinese():
    Path("notes.txt").write_bytes("Müller, Zoë".encode("cp1252"))

    assert read(Path("notes.txt")) == "Müller, Zoë"


BRIEF = said(product="Lumo lamp", selling_points=["lasts 40 hours", "folds flat"], tone="playful")
GOOD = "Lumo lasts 40 hours and folds flat!"


def graded(*rounds):
    """Each round's text, and its three grades, whose mean is its score."""
    replies = []
    for text, score in rounds:
        replies.append(chat(text))
        replies += (said(feedback=f"fix {score + by}", score=score + by) for by in (-1, 0, 1))
    return replies


@pytest.mark.parametrize(
    ("rounds", "route"),
    [
        ([(GOOD, 86)], "publish"),
        ([(GOOD, 85), (GOOD, 90)], "refine publish"),
        ([(GOOD, 60), (GOOD, 90)], "refine publish"),
        ([(GOOD, 59), (GOOD, 90)], "draft publish"),
        ([(GOOD, 59), (GOOD, 20)], "draft hand_over"),
        ([(GOOD.replace("40", "400"), 99), (GOOD, 90)], "refine publish"),
        ([(GOOD, 70)] * 3, "refine refine hand_over"),
    ],
)
def test_a_grade_routes_the_copy_and_the_brief_holds_throughout(provider, rounds, route):
    provider.will(BRIEF, *graded(*rounds))
    agent = load("copywriter", "openai:m", "tellwhy.db")

    run = agent.run("Lumo lasts 40 hours and folds flat.")

    assert [step.split(":")[1] for step in path(run).split() if ":" in step][1:] == route.split()
    prompts = [request["messages"][-1]["content"] for request in provider.requests[1:]]
    assert all("folds flat" in prompt and "playful" in prompt for prompt in prompts[::4])
    assert len({*prompts[1:4]}) == 3
    assert all(rounds[0][0] in prompt for prompt in prompts[1:4])
    assert len(rounds) == 1 or all(f"fix {rounds[0][1] + by}" in prompts[4] for by in (-1, 0, 1))
    assert (agent.resume(run.id, reply="Ship") if run.approval else run).answer == GOOD


def test_thin_material_is_put_to_a_model_and_then_to_a_person(provider):
    thin = said(product="Lumo lamp", selling_points=["nice", "made up"], tone="")
    provider.will(thin, said(state="ask_more"), BRIEF, *graded((GOOD, 90)))
    agent = load("copywriter", "openai:m", "tellwhy.db")
    run = agent.run("Lumo is nice.")
    Path("material").mkdir()
    Path("material/competitors.txt").write_text("Glow is a cheaper lamp.\nUnrelated.")

    assert agent.resume(run.id, reply="It lasts 40 hours and folds flat.").answer == GOOD
    assert '["Glow is a cheaper lamp."]' in provider.requests[3]["messages"][-1]["content"]
