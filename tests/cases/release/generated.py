"""Made from run kqjngcd55f4j. No tool runs, and no journal is needed."""

import os
from pathlib import Path

import pytest

from tellwhy.testing import Recording, assert_called, outcomes

# The request: Please refund order A-300, it arrived broken.
recording = Recording(
    Path(__file__).with_suffix(".json"),
    agent="old_shop.agents:clerk",
    folder=".",
)


def test_with_the_recorded_replies():
    run = recording.replay()

    assert outcomes(run) == [
        ('lookup_order(order_id="A-300")', "allow", "ok"),
        ('refund(order_id="A-300", amount=128)', "ask", "ok"),
    ]
    assert run.answer == "Paid."


@pytest.mark.skipif(not os.getenv("TELLWHY_LIVE"), reason="TELLWHY_LIVE=1 asks a real model")
def test_with_a_live_model():
    run = recording.live()

    assert_called(run, "refund", order_id="A-300", amount=128)
    assert run.status in ("done", "waiting")
    assert not [f.message for f in run.findings if f.kind == "false_success"]
