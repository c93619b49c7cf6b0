"""The choice of language, and the catalogues."""

import re

import pytest

from scripts import messages
from tellwhy import TellwhyError
from tellwhy.text.language import preferred

PLACEHOLDER = re.compile(r"\{\w*(?::[^{}]*)?\}|%\(\w+\)\w")


def test_every_message_is_translated():
    assert [entry.msgid for entry in messages.missing()] == [], "Run scripts/messages.py."


def test_no_translation_is_left_over_and_each_keeps_its_placeholders():
    used = messages.in_source()
    for entry in messages.translated():
        assert (entry.msgctxt, entry.msgid) in used
        said = entry.msgstr or entry.msgstr_plural[0]
        wanted = PLACEHOLDER.findall(entry.msgid_plural or entry.msgid)
        assert {*PLACEHOLDER.findall(said)} == {*wanted}, entry.msgid


@pytest.mark.parametrize(
    ("environment", "browser", "language"),
    [
        ({}, None, "en"),
        ({"LANG": "zh_CN.UTF-8"}, None, "zh"),
        ({"LANG": "zh_CN.UTF-8", "LANGUAGE": "fr:en"}, None, "en"),
        ({"LANG": "zh_CN.UTF-8"}, "en-GB,en;q=0.9,zh;q=0.8", "en"),
        ({}, "fr, zh-Hans-CN;q=0.9", "zh"),
        ({"TELLWHY_LANG": "ZH-cn"}, "en", "zh"),
    ],
    ids=str,
)
def test_the_readers_language(monkeypatch, environment, browser, language):
    for name in ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert preferred(browser) == language


def test_an_unknown_language_is_refused(monkeypatch):
    monkeypatch.setenv("TELLWHY_LANG", "klingon")
    with pytest.raises(TellwhyError, match="en or zh"):
        preferred()
