"""The docs' examples work, their links lead somewhere, and the command line explains itself."""

import re
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from support.docs import (
    PAGES,
    ROOT,
    TELLWHY,
    TUTORIALS,
    Block,
    Clerk,
    Reader,
    anchors,
    blocks,
    make_targets,
    prose,
    subcommand,
)
from support.provider import Teller

from tellwhy.memory import model_cache
from tellwhy.models import names

WITH_EXAMPLES = [page for page in PAGES if any(blocks(page)) and page not in TUTORIALS]
ELSEWHERE = ("gate.md", "gateway.md", "langchain.md", "openai-agents.md", "pydantic-ai.md")


@pytest.fixture
def reader(request, provider, monkeypatch):
    """A model's name must be valid, and then means the clerk. Memory loads no model."""
    resolve = names._resolve

    def stand_in(model):
        real = resolve(model)
        return Clerk(real) if isinstance(model, str) else real

    monkeypatch.setattr(names, "_resolve", stand_in)
    monkeypatch.setattr(model_cache, "_load", lambda role, name: None)
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a target adds its folder
    monkeypatch.setenv("TELLWHY_OPEN_METEO", provider.url)
    # An example makes its agent on import. One imported earlier has the real local model.
    imported = forget_examples()
    yield lambda page: Reader(page, request.getfixturevalue)
    forget_examples()
    sys.modules.update(imported)
    if "tellwhy.examples" in imported:
        sys.modules["tellwhy"].examples = imported["tellwhy.examples"]


@pytest.fixture
def refunding_model(monkeypatch):
    """For the pages whose agents are not ours, with the policy that the first of them gives."""
    policy = next(block for block in blocks(ROOT / "docs/gate.md") if block.language == "yaml")
    Path("policy.yaml").write_text(policy.text)
    script = [[("refund", {"order_id": "A-1", "amount": 450})]]
    with Teller({"Refund 450 for order A-1.": script}) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        yield


def forget_examples():
    loaded = [name for name in sys.modules if name.startswith("tellwhy.examples")]
    vars(sys.modules["tellwhy"]).pop("examples", None)
    return {name: sys.modules.pop(name) for name in loaded}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda p: p.name)
def test_the_examples_work(page, reader, request):
    reading = reader(page)
    if page.name in ELSEWHERE:
        request.getfixturevalue("refunding_model")

    for block in blocks(page):
        try:
            reading.follow(block)
        except Exception as error:
            error.add_note(f"In the block at {page}:{block.line}")
            raise


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("python", "Agent(polcy='policy.yaml')", "polcy"),
        ("python", "Agent(model='gpt-5')", "Unknown model"),
        ("python", "Agent(tools=TOOLS, max_steps=1).run('Refund A-100')", "step"),
        ("python", "def test_it(tmp_path): raise ValueError('it ran')", "it ran"),
        ("yaml", "{default: allow, rules: [{tool: refnud, then: ask}]}", "refnud"),
        ("yaml", "{start: a, states: {a: {tool: write_cpy, next: a}}}", "write_cpy"),
        ("yaml", "on_error: {logic: skpi}\n", "skpi"),
        ("yaml", "services: {}", "no policy"),
        ("sql", "SELECT nothing_at_all FROM runs", "no such column"),
        ("console", "$ tellwhy why RUN --step 9", "no step 9"),
        ("console", "$ tellwhy serve --prot 80", "--prot"),
        ("console", "$ tellwhy move postgresql://db/journal", "no command"),
        ("console", "make tests", "no such target"),
        ("console", "$ export TELLWHY_DATABASE=x", "Nothing reads"),
        ("console", "$ ls", "Nothing checks"),
        ("ruby", "puts 1", "Nothing checks"),
        ("", "$ tellwhy runs", "needs a language"),
    ],
)
def test_a_wrong_example_is_caught(language, text, complaint, reader):
    page = Path("page.md")
    reading = reader(page)

    with pytest.raises(Exception, match=complaint):
        reading.follow(Block(page, 1, language, text))


def test_every_fence_is_closed():
    assert not [page.name for page in PAGES if re.search(r"```|~~~", prose(page))]


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        text = re.sub(r"`[^`]*`", "", prose(page))
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", text):
            name, _, anchor = unquote(link).partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")

    assert not broken, "\n".join(broken)


def test_commands_in_the_text_exist():
    unknown = []
    for page in PAGES:
        for line in re.findall(r"`([^`]*)`", prose(page)):
            match line.split():
                case ["make", target, *_] if target not in make_targets():
                    unknown.append(f"{page.name}: {line}")
                case ["tellwhy", _, *_] as words:
                    command, rest = subcommand(words[1:])
                    known = {o for one in command.params for o in one.opts + one.secondary_opts}
                    given = {word for word in rest if word.startswith("--")} - {"--help"}
                    no_command = hasattr(command, "commands") and rest and rest[0][0].islower()
                    if no_command or given - known:
                        unknown.append(f"{page.name}: {line}")

    assert not unknown, "\n".join(unknown)


def test_every_command_option_and_argument_has_help():
    def bare(name, command):
        if not command.help:
            yield name
        yield from (f"{name}: {one.opts[0]}" for one in command.params if not one.help)
        for word, below in getattr(command, "commands", {}).items():
            yield from bare(f"{name} {word}", below)

    assert not list(bare("tellwhy", TELLWHY))
