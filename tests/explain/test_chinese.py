"""What people read follows their language. What is stored, sent or printed as JSON does not."""

import asyncio
import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest
from rich.cells import cell_len
from support.chinese import HAN, REQUEST, clerk, english_share
from support.governed import policy, refund
from support.journal import column, sql

from tellwhy import Agent, Journal, TellwhyError, ToolError
from tellwhy.cli.interactive import ask_user
from tellwhy.explain.layout import Page
from tellwhy.explain.report import conversation_report, run_report
from tellwhy.explain.terminal import render_conversation, render_report
from tellwhy.explain.terminal_diagnosis import tell_difference
from tellwhy.explain.terminal_lines import Lines
from tellwhy.explain.wording import cause_words, error_words, finding_words, statement_words
from tellwhy.testing import ScriptedModel, call
from tellwhy.text.language import speaking

APP = f"""
import sys
sys.path.append({str(Path(__file__).parent.parent)!r})
from support.chinese import clerk
agent = clerk(test_causes=True)
"""


@pytest.fixture
def chinese(monkeypatch):
    monkeypatch.setenv("TELLWHY_LANG", "zh")


def approved_run(**given):
    agent = clerk(test_causes=True)
    run = agent.run(REQUEST, **given)
    Journal().approve(run.approval.id, by="主管", note="已核对照片")
    return agent.resume(run.id)


def english_words(text):
    """Return the plain words, without calls, commands, ids and names that have a `_`."""
    plain = re.sub(r"\w+\(.*?\)|`.*?`|tellwhy .*|--\w+|\S*[\d_./]\S*", " ", text, flags=re.ASCII)
    return {*re.findall("[A-Za-z]{2,}", plain)} - {*column("SELECT id FROM runs")}


def test_under_a_quarter_of_why_is_english_for_a_chinese_agent(monkeypatch):
    run = approved_run()
    in_english = run.why()
    monkeypatch.setenv("TELLWHY_LANG", "zh")
    told = run.why()

    for part in (
        "来自第 1 步 lookup_order 返回的金额 [溯源]",
        "已拦截     规则“不发优惠券”禁止这次调用。",
        "已批准     主管：“已核对照片”",
        "编造参数（决策）",
        "，出自用户请求 [已验证]",
    ):
        assert part in told
    print(f"English: {english_share(told):.0%}, and {english_share(in_english):.0%} untranslated")
    assert english_share(told) < 0.25 < 0.5 < english_share(in_english)
    assert english_words(told) == {"amount", "code"}  # the tools' own arguments


@pytest.mark.parametrize("width", [44, 61, 80])
def test_chinese_lines_line_up_and_wrap_by_its_rules(width):
    state = approved_run(conversation="茶壶")._state
    with speaking("zh"):
        texts = [
            render_report(run_report(state), width=width).plain,
            render_conversation(conversation_report([state]), width=width).plain,
        ]

    for line in (line for text in texts for line in text.split("\n")):
        assert cell_len(line) <= width
        assert not re.match(r"\s*[，。、；：）”\]]", line) and not re.search(r"[（“\[第]$", line)
        assert not re.search(r"\S [，。；：）]|[，。；：（] \S", line)
        if labelled := re.match(r"(?:   )?[\u4e00-\u9fff]+  +", line):
            assert cell_len(labelled[0]) == 14


def test_an_opening_quote_stays_with_the_chinese_after_it():
    page = Page(16)
    page.add("", "lookup_order=1“茶壶碎了”")

    assert page.text().plain == "lookup_order=1\n“茶壶碎了”"


def test_a_difference_marks_the_characters_that_changed():
    lines = Lines(100, whole=False)
    tell_difference(lines, {"before": "破损时全额退款。", "after": "破损时部分退款。"}, ("A", "B"))
    text = lines.text()

    marked = [text.plain[s.start : s.end] for s in text.spans if s.style in ("red", "green")]
    assert marked == ["全额", "部分"]


def test_the_language_changes_no_request_no_record_and_no_json(tellwhy, monkeypatch):
    Path("shop.py").write_text(APP)
    made = {}
    for language in ("en", "zh"):
        monkeypatch.setenv("TELLWHY_LANG", language)
        tellwhy("run", "shop.py", REQUEST, code=3)
        run = Journal().run("last")
        tellwhy("deny", run.approval.id, "--by", "主管")
        tellwhy("resume", run.id)
        tellwhy("reflect", run.id)
        rows = sql("SELECT kind, body FROM events WHERE run_id = ? ORDER BY seq", run.id)
        made[language] = run.id, str(rows).replace(run.id, ""), Path("requests.txt").read_bytes()
        Path("requests.txt").unlink()
    (first, *in_english), (second, *in_chinese) = made.values()

    assert in_english == in_chinese
    tellwhy("run", "shop.py", REQUEST, code=3)
    commands = [
        *(("why", second), ("check",), ("reflect", second), ("diff", second, "last"), ("runs",)),
        *(("approvals",), ("stats",), ("verify",), ("replay", first), ("replay", second)),
        ("sql", "SELECT * FROM findings"),
    ]
    for command in commands:
        printed = {}
        for language in ("zh", "en"):
            monkeypatch.setenv("TELLWHY_LANG", language)
            printed[language] = tellwhy(*command, "--json", code=int(command == ("check",))).stdout
        assert printed["zh"] == printed["en"], command
        assert command[0] != "replay" or json.loads(printed["zh"])["same"]


def troubled_agent():
    """Nearly all that can go wrong with an English agent."""

    def find_order(order_id: str) -> dict:
        raise ToolError("No such order.")

    rules = policy(
        "- {name: cap, tool: refund, when: args.amount > 100, then: block}\n"
        "- {name: once, tool: refund, limit: {max: 1}, then: block}"
    )
    unsure = {"reason": "Just so.", "confidence": 0.2}
    script = [
        call("refund", order_id="A-101", amount="900", _why=unsure),
        *[call("refund", order_id="A-100", amount=5)] * 2,
        call("refnd"),
        "",
        *[call("find_order", order_id="A-100")] * 9,
    ]
    return Agent(model=ScriptedModel(script), tools=[refund, find_order], policy=rules)


def test_nothing_chinese_is_stored_of_a_run_that_is_made_while_it_is_spoken():
    with speaking("zh"):
        run = asyncio.run(troubled_agent().arun("Refund order A-100."))
        data = [run_report(run._state), Journal().reflect(run.id)]

    assert {"loop", "invented_argument", "low_confidence"} <= {one.kind for one in run.findings}
    assert not HAN.search(json.dumps([data, sql("SELECT body FROM events")], ensure_ascii=False))


def test_what_the_model_was_told_in_english_is_shown_in_chinese(chinese):
    run = troubled_agent().run("Refund order A-100.")
    told = re.sub(r"\n {14,}", "", run.why())

    for said in (
        "规则“cap”禁止这次调用。",
        "规则“once”禁止这次调用。这次调用会超出限额。",
        'amount：把 "900" 当作 900',
        "没有名为 refnd 的工具。",
        "回复是空的。请调用工具或给出回答。",
        "你陷入了循环：find_order(",
        "已停止         陷入循环：",
        "用户请求中的 A-100 与它只差一个字符。",
        "No such order.",  # the tool's own words
    ):
        assert said in told


def test_what_is_on_record_is_worded_by_its_code_or_else_by_its_text():
    run = troubled_agent().run("Refund order A-100.")
    report, reflection = run_report(run._state), Journal().reflect(run.id)
    findings = run._state.turn.findings
    statements = [*reflection["issues"], reflection["root_cause"], reflection["evidence"][-1]]

    def without(one, *keys):
        return {key: value for key, value in one.items() if key not in keys}

    assert [*map(finding_words, findings)] == [(one["message"], one["advice"]) for one in findings]
    with speaking("zh"):
        cause = cause_words(report["cause_code"], report["cause_params"], "reworded since")
        assert cause == cause_words(None, None, report["cause"]) and HAN.search(cause)
        for one in findings:
            assert all(map(HAN.search, finding_words(one | {"message": "reworded since"})))
            later = one | {"code": "loop.of_a_later_release", "message": "New.", "advice": "Old."}
            assert finding_words(later) == ("New.", "Old.")
        assert finding_words(without(findings[0], "code", "params")) == finding_words(findings[0])
        for one in statements:
            assert one["code"] and HAN.search(statement_words(one)[0])
            assert "suggestion" not in one or HAN.search(statement_words(one)[1])


def test_an_operators_errors_are_chinese_on_the_terminal_and_english_in_a_program(chinese, tellwhy):
    assert "错误：找不到运行记录" in tellwhy("runs", code=2).stderr
    run = clerk().run(REQUEST)
    id = run.approval.id
    assert tellwhy("approve", id, "--by", "主管").stdout.startswith("已批准 refund(")

    assert re.fullmatch(
        rf"错误：{id} 已于 \S+ 由主管批准。\n", tellwhy("deny", id, "--by", "乙", code=2).stderr
    )
    with pytest.raises(TellwhyError, match="There is no run 'nope'") as raised:
        Journal().run("nope")
    with speaking("zh"):
        assert "中没有运行 'nope'。" in error_words(raised.value)


def test_the_commands_speak_chinese(chinese, tellwhy):
    first, second = approved_run(), clerk().run(REQUEST)
    commands = [
        *(("approvals",), ("runs",), ("stats",), ("verify",), ("reflect", first.id)),
        *(("diff", first.id, second.id), ("outliers", first.id, second.id), ("check",)),
    ]

    for command in commands:
        printed = tellwhy(*command, code=int(command == ("check",))).stdout
        assert HAN.search(printed)
        assert english_words(printed) <= {"amount", "code", "refund"}, command


def test_the_prompt_asks_in_chinese_and_takes_a_chinese_yes(monkeypatch):
    run, asked, typed = clerk().run(REQUEST), [], ["是", ""]
    monkeypatch.setattr("builtins.input", lambda prompt: asked.append(prompt) or typed.pop(0))
    monkeypatch.setattr("tellwhy.cli.interactive._drop_typed_ahead", lambda: None)

    with speaking("zh"):
        assert ask_user(Journal(), run)

    assert asked[0] == "\n是否批准？是 [y]，否 [n]，直接回车则稍后处理："
    assert sql("SELECT answer FROM answers") == [("approved",)]


def test_a_webhook_has_chinese_only_in_its_text_for_people(chinese, hook, monkeypatch):
    approval = clerk(notify=hook.url).run(REQUEST).approval
    clerk(notify=f"slack:{hook.url}").run(REQUEST)
    monkeypatch.setenv("TELLWHY_LANG", "klingon")
    assert clerk(notify=hook.url).run(REQUEST).status == "waiting"
    plain, slack, misconfigured = hook.received

    text = f"售后客服想调用 refund，正在等待审批（{approval.id}）。"
    assert plain == {"event": "waiting", "text": text, **asdict(approval)}
    assert "模型的理由：茶壶到货就碎了" in slack["blocks"][2]["text"]["text"]
    assert "waits for approval" in misconfigured["text"]


def test_under_a_quarter_of_its_page_is_english(page, site):
    run, shares = approved_run(), {}

    for language in ("en", "zh"):
        page.goto(f"{site.base}/runs/{run.id}?token=operator&lang={language}")
        shares[language] = english_share(shown := page.locator("body").inner_text())

    print(f"English: {shares['zh']:.0%}, and {shares['en']:.0%} untranslated")
    assert shares["zh"] < 0.25 < 0.5 < shares["en"]
    assert english_words(shown) <= {"amount", "code", "refund", "tellwhy", "EN", "UTC"}
