"""Loading a TARGET behaves as Python's own import does, except that no agent runs."""

import sys
from pathlib import Path

import pytest

from tellwhy import TellwhyError
from tellwhy.targets import load

AGENT = """
from tellwhy import Agent
from tellwhy.testing import ScriptedModel

print("loaded")
agent = Agent(name="packaged", model=ScriptedModel(["Hello."]))
"""


@pytest.fixture
def package(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_app").mkdir()

    def write(init, bot):
        Path("my_app/__init__.py").write_text(init)
        Path("my_app/bot.py").write_text(bot)

    yield write
    for name in ("my_app", "my_app.bot"):
        sys.modules.pop(name, None)


def test_a_module_that_its_package_imports_is_executed_once(package, capsys):
    package("from my_app.bot import agent", AGENT)

    assert load("my_app.bot:agent").name == "packaged"
    assert capsys.readouterr().out == "loaded\n"


def test_a_script_that_its_package_imports_does_not_run_its_agent(package):
    package("from my_app import bot", f"{AGENT}agent.run('Hi')")

    assert load("my_app.bot:agent").name == "packaged"
    assert not Path("tellwhy.db").exists()


def test_a_loaded_module_is_an_attribute_of_its_package(package):
    package("", AGENT)
    load("my_app.bot:agent")

    import my_app.bot

    assert my_app.bot.agent.name == "packaged"


def test_a_module_that_fails_gives_the_same_error_each_time(package):
    package("", f"raise KeyError('API_KEY')\n{AGENT}")

    for _ in range(2):
        with pytest.raises(TellwhyError, match=r"bot.py, line 1: .*API_KEY"):
            load("my_app.bot:agent")


@pytest.mark.parametrize("name", ["my_app.other", "my_app.bot.inner", "other.bot"])
def test_a_missing_module_is_named_in_full(name, package):
    package("", AGENT)

    with pytest.raises(TellwhyError, match=f"There is no module {name} here"):
        load(f"{name}:agent")
