"""The tutorials and examples print what they say, and the manual's reference is complete."""

import ast
import doctest
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.docs import ROOT, TUTORIALS, blocks

from scripts import python_reference
from tellwhy import Journal

EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def is_like(expected, printed):
    """Compare without regard to gaps. `...` stands for any text."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(expected.strip(), printed.strip(), flags)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_prints_what_it_says(file):
    docstring = ast.get_docstring(ast.parse(file.read_text("utf-8")))

    printed = python("-P", file)

    assert is_like(docstring.split("It prints:\n")[1], printed), printed
    assert f"({file.name})" in (ROOT / "examples/README.md").read_text("utf-8")


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_prints_what_it_says(page, tellwhy, monkeypatch):
    monkeypatch.setenv("TELLWHY_LANG", "zh" if ".zh" in page.name else "en")
    monkeypatch.setenv("COLUMNS", "100")
    _, *steps = blocks(page)  # the first installs it

    for block in steps:
        if block.language != "console":
            Path(block.text.split()[1]).write_text(block.text, "utf-8")
            continue
        for line, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.MULTILINE):
            program, *words = shlex.split(line)
            words = [Journal().approvals()[0].id if word == "ID" else word for word in words]
            if program == "pytest":
                printed = python("-m", "pytest", *words)
            else:
                waits = words[0] == "run" and Path("tellwhy.db").exists()
                done = tellwhy(*words, code=3 if waits else 0)
                printed = done.stdout or done.stderr
            assert is_like(expected, printed), f"{line}\n{printed}"


def test_the_demo_shows_what_it_says_of_its_recording(tellwhy):
    shown = tellwhy("demo", "--no-viewer", "--db", "demo.db").stdout
    reports = json.loads(tellwhy("demo", "--json").stdout)

    assert "This is a recording" in shown and "Blocked" in shown and "[tested]" in shown
    assert {model for one in reports for turn in one["turns"] for model in turn["models"]} == {
        "local:HuggingFaceTB/SmolLM3-3B"
    }
    journal = Journal("demo.db")
    assert journal.verify() and [one.rule for one in journal.approvals()] == ["untrusted-sources"]
    assert journal.approvals()[0].expires_at > "2100"
    assert "Approved" in tellwhy("why", "茶壶", "--db", "demo.db").stdout
    assert "names a new file" in tellwhy("demo", "--db", "demo.db", code=2).stderr


def test_the_readmes_quote_the_recording(tellwhy, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    for name, language in (("README.md", "en"), ("README.zh.md", "zh")):
        monkeypatch.setenv("TELLWHY_LANG", language)
        quoted = next(block for block in blocks(ROOT / name) if block.language == "text")
        assert is_like(f"...{quoted.text}...", tellwhy("demo", "--no-viewer").stdout)


def test_the_demo_serves_its_recording_under_a_label(page):
    command = [sys.executable, "-m", "tellwhy", "demo", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            page.goto(next(line for line in demo.stdout if line.startswith("http://")))
            page.get_by_role("link", name="INV-207").click()
            page.get_by_label("Your name").first.fill("reader")
            page.get_by_role("button", name="Deny").click()
            page.get_by_text("The call was denied").wait_for()
            assert "This is a recording" in page.locator("body > .label").inner_text()
        finally:
            demo.terminate()
    assert not Path("tellwhy.db").exists()


def test_the_python_reference_is_that_of_the_source():
    assert python_reference.PAGE.read_text("utf-8") == python_reference.page(), "Run make docs."


def test_every_environment_variable_is_listed():
    source = "".join(file.read_text("utf-8") for file in ROOT.glob("src/**/*.py"))
    read = {*re.findall(r"\b(?:TELLWHY|OPENAI|ANTHROPIC|OLLAMA|OTEL|TEMPORAL|HF)_[A-Z_]+", source)}
    read |= {*re.findall(r'environ\.get\("(\w+)"', source)}

    listed = (ROOT / "docs/environment.md").read_text("utf-8")

    assert [name for name in read if f"`{name}`" not in listed] == []


def test_the_manual_builds_as_a_site():
    python("-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", Path("site").absolute())

    assert "<table>" in Path("site/policy/index.html").read_text("utf-8")
