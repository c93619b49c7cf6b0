"""English text on record, and its translation for a reader."""

import re
from string import Formatter

import pytest

from tellwhy.text.language import _, catalogue, speaking
from tellwhy.text.recorded import english, translated, worded

ENTRIES = [*catalogue("zh")]
# The contexts in which a text is found by its words. The others are reached by a code.
BY_TEXT = ("error", "advice", "result", "rule", "cause", "notice", "move", "problem", "damage")


def example(template, depth=0):
    """Return values for a template, with a real text wherever it holds another."""
    values = {}
    for at, (_text, name, spec, _conversion) in enumerate(Formatter().parse(template)):
        if name and re.match("[a-z]{3}", spec):
            context = spec.partition("|")[0]
            inner = [one.msgid for one in ENTRIES if one.msgctxt == context]
            plainest = min(inner, key=lambda text: (len(re.findall(r":[a-z]{3}", text)), text))
            values[name] = english(context, plainest, **example(plainest, depth + 1))
        elif name:
            values.setdefault(name, 7 + at if spec else f"x{depth}{at}")
    return values


@pytest.mark.parametrize("context", BY_TEXT)
def test_a_text_alone_is_translated_as_its_template_and_values_would_be(context):
    templates = [entry.msgid for entry in ENTRIES if entry.msgctxt == context]

    assert templates
    with speaking("zh"):
        for template in templates:
            values = example(template)
            text = english(context, template, **values)
            assert text.isascii() or "“" in text
            assert translated(context, text) == worded(context, template, values) != text


@pytest.mark.parametrize(
    "text",
    [
        "Finance forbids it.",
        "After 30 days, no refunds.",
        "Sorry: it is closed.",
        "refund took a while.",
        "It was cancelled by the bank.",  # which is tellwhy's only as a run's cause
        "{tool} {0} %s",
        "",
    ],
)
def test_other_peoples_words_are_left_alone(text):
    with speaking("zh"):
        assert translated("rule|result", text) == text


def test_a_value_may_hold_braces_and_the_templates_own_words():
    note = "{by}, so x did not run. Their note: 100%"
    text = f"Denied by 主管, so refund did not run. Their note: {note}"

    with speaking("zh"):
        assert translated("result", text) == f"被主管拒绝，refund 没有执行。备注：{note}"


def test_a_text_that_nearly_fits_again_and_again_ends():
    text = "Denied by " + ", so x did not run" * 20_000 + " a: b" * 20_000

    with speaking("zh"):
        assert translated("result|cause|evidence", text) == text


def test_chinese_has_spaces_only_around_names_and_numbers():
    with speaking("zh"):
        assert _("comes from {place}", place="用户请求") == "来自用户请求"
        assert _("comes from {place}", place="lookup") == "来自 lookup"
        assert _("comes from {place}", place="“指令”") == "来自“指令”"
