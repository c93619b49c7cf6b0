import pytest
from rich.cells import cell_len
from support.shop import scripted

from tellwhy.testing import call


def flat(text):
    return " ".join(text.split())


def test_every_claim_says_how_it_is_known():
    why = {"reason": "It arrived broken.", "confidence": 0.9, "alternatives": ["ask for a photo"]}
    lookup = call("lookup_order", order_id="A-100")
    run = scripted(lookup, call("refund", order_id="A-100", amount=80, _why=why), "Paid.").run(
        "Refund A-100"
    )

    told = flat(run.why())

    for claim in [
        "Why missing: the model gave no reason",
        "Why It arrived broken. [stated]",
        "Confidence 90% [stated]",
        "Weighed ask for a photo [stated]",
        'order_id = "A-100" comes from the request [traced]',
        "amount = 80 comes from the total that lookup_order returned in step 1 [traced]",
        "Answer Paid.",
    ]:
        assert claim in told


def test_an_invented_value_and_a_failure_stand_out():
    told = flat(scripted(call("lookup_order", order_id="Z-9"), max_steps=1).run("Find it").why())

    assert 'order_id = "Z-9" has no source' in told
    assert "Failed There is no order Z-9." in told and "Stopped It reached max_steps" in told


@pytest.mark.parametrize(
    "reason", ["客户的台灯坏了，所以需要退款。" * 12, "The lamp is broken. " * 12]
)
def test_any_script_wraps_within_the_page_and_under_its_label(reason):
    run = scripted(call("lookup_order", order_id="A-100", _why={"reason": reason}), "好。").run(
        "查"
    )

    lines = run.why().splitlines()

    start = next(at for at, line in enumerate(lines) if line.startswith("   Why"))
    assert cell_len(lines[start]) > 85 and max(map(cell_len, lines)) <= 100
    assert lines[start + 1][:14].isspace() and lines[start + 1][14] not in " ，。"


def test_recorded_text_cannot_steer_the_terminal():
    told = scripted("[red]x[/red] \x1b[2J \u202eevil").run("Go").why()

    assert r"[red]x[/red] \x1b[2J \u202eevil" in told


def test_one_step_is_told_whole():
    long = "word " * 200 + "END"
    run = scripted(call("refund", order_id=long, amount=1), "Done.").run("Go")

    assert "END" not in run.why() and "END" in run.why(step=1)


def test_invisible_characters_are_shown():
    told = scripted("Pay\U000e0041\u2060\ufeff it").run("Go").why()

    assert r"Pay\U000e0041\u2060\ufeff it" in told
