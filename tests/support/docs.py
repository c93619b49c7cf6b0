"""Find the examples in the docs, and follow them as a reader would."""

import gzip
import json
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from inspect import signature
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from ruamel.yaml import YAML
from typer.main import get_command

from support.journal import sql
from support.logs import conversation
from support.shop import scripted
from tellwhy import Agent, Journal, Workflow
from tellwhy.cli.app import application, main
from tellwhy.events.messages import ToolResult, UserMessage
from tellwhy.events.model_protocol import ProposedCall, Reply, Usage
from tellwhy.targets import load
from tellwhy.testing import call

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), ROOT / "examples/README.md", *ROOT.glob("docs/*.md")])
TUTORIALS = sorted(ROOT.glob("docs/tutorial*.md"))  # which are followed to the letter
TELLWHY = get_command(application())

_FENCE = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\2 *$", re.MULTILINE | re.DOTALL)


# What a page says


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str


def blocks(page):
    text = page.read_text("utf-8")
    for found in _FENCE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        yield Block(page, line, found[3].strip(), textwrap.dedent(found[4]))


def commands(block):
    """The words of each. Where there are prompts, the other lines are output."""
    prompt = r"\$ " if re.search(r"^\$ ", block.text, re.MULTILINE) else ""
    line = r"""(?:"[^"]*"|'[^']*'|#.*|.)+"""  # a quotation may span lines
    found = re.findall(f"^{prompt}({line})", block.text.replace("\\\n", " "), re.MULTILINE)
    return [words for one in found if (words := shlex.split(one, comments=True))]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    seen = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        yield f"{slug}-{seen.count(slug)}" if slug in seen else slug
        seen.append(slug)


def make_targets():
    return re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)


def subcommand(words):
    """The command that these words name, and the words that are left for it."""
    command = TELLWHY
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


# What the pages take for granted

PRELUDE = '''
from pydantic import BaseModel
from tellwhy import Agent, Journal, ToolError, tool

key = token = "not-a-secret"

class Job(BaseModel):
    order_id: str

class Receipt(BaseModel):
    number: str

@tool(effect="read")
def lookup_order(order_id: str) -> dict:
    """Find an order by its id."""
    return {"item": "desk lamp", "total": {"A-300": 128, "A-400": 900}.get(order_id, 80)}

def refund(order_id: str, amount: float) -> str:
    """Pay money back for an order."""
    return "refunded"

def pay(account: str, amount: float):
    raise TimeoutError  # so its outcome is unknown

def grade_copy(text: str):
    return {"score": 40}

def write_copy(brief: str):
    return f"Buy it! {brief}"

def directory(name: str): ...
def send_mail(to: str, body: str): ...
def read_file(path: str): ...
def shell(command: str): ...

TOOLS = [lookup_order, refund, pay, directory, send_mail, read_file, shell]
agent = Agent(name="refunds", tools=TOOLS, policy="refund.yaml")
'''

# The states to which a part of a workflow may lead.
STATES = ("close", "explain", "hand_over", "refund", "use_cache")

# These last until stopped, reach a server, or need a model that writes. Each has its own tests.
ONLY_PARSED = re.compile(
    r"tellwhy (serve|demo|gateway|submit|worker|migrate|run minutes|run copywriter)\b|--follow|--temporal|://"
)
# Besides 0: a run that waits, a finding, a difference.
EXIT_CODES = {"run": 3, "resume": 3, "check": 1, "replay": 1}
# The id of a run, its first four characters, or the id of an approval.
_SHOWN_ID = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])(?:[a-z\d]{4}|[a-z\d]{12})(-\d+)?")


class Clerk:
    """Stands in for every model. It looks an order up, and refunds it as its note says or whole."""

    def __init__(self, real):
        self.name, self.media_types = real.name, getattr(real, "media_types", ())

    def render(self, request):
        return {}

    async def send(self, request, rendered):
        asked = " ".join(m.text for m in request.messages if isinstance(m, UserMessage))
        found = " ".join(m.text for m in request.messages if isinstance(m, ToolResult))
        order = re.search(r"A-\d+", asked)
        amount = re.search(r"Refund (\d+)", found) or re.search(r'"total": ?(\d+)', found)
        offered, calls = [tool.name for tool in request.tools], []
        if order and request.step == 1 and "lookup_order" in offered:
            calls = [ProposedCall("lookup_order", {"order_id": order[0]})]
        elif order and amount and request.step == 2 and "refund" in offered:
            calls = [ProposedCall("refund", {"order_id": order[0], "amount": int(amount[1])})]
        return Reply(text="" if calls else "That is all.", calls=calls, usage=Usage(100, 10, 0))


class Reader:
    """Follows one page from its top, in the present folder, with a journal that has runs."""

    def __init__(self, page, fixture):
        self.fixture = fixture
        self.script = "" if page.parent == ROOT else PRELUDE  # a README takes nothing for granted
        self.workflow = self.own_run = None

        refunds = (ROOT / "src/tellwhy/examples/refund.yaml").read_text("utf-8")
        _write("refund.yaml", refunds)
        _write("policy.yaml", refunds if page.name == "agents.md" else "default: allow")
        _write("steps.py", PRELUDE)
        _write("chats.jsonl.gz", json.dumps(conversation("Hello.")))
        _write("traces/a.json", (ROOT / "tests/cases/traces/langgraph-clean.json").read_bytes())

        self.agent, self.tools = load("steps.py:agent"), runpy.run_path("steps.py")["TOOLS"]
        self.done = self.agent.run("Refund order A-100.", conversation="ID").id
        self.names = {"__name__": "__main__", "__file__": str(Path("app.py").absolute())}
        exec(self.script, self.names)

    def follow(self, block):
        ways = {"python": self.python, "yaml": self.yaml, "sql": self.sql, "console": self.console}
        ways |= {"": self.output, "text": self.output}
        assert block.language in ways, f"Nothing checks a block of {block.language}."
        if not Journal().approvals():
            self.agent.run("Refund order A-300.")
        ways[block.language](block)

    def output(self, block):
        code = re.search(r"^(\$|tellwhy|make|import|from \S+ import) ", block.text, re.MULTILINE)
        assert not code, "This is an example, so its fence needs a language."

    def sql(self, block):
        self.tellwhy(["sql", block.text])

    def python(self, block):
        source, before = self.on_loopback(block.text), dict(self.names)
        self.script += source
        exec(compile("\n" * block.line + source, block.page, "exec"), self.names)
        for name, test in list(self.names.items()):
            if name.startswith("test_") and test is not before.get(name):
                self.test(test)
        causes = sql("SELECT cause FROM runs WHERE status IN ('failed', 'stopped')")
        assert not causes, f"A run did not come off: {causes}"

    def test(self, test):
        """Its arguments are fixtures, or one that it is parametrized with."""
        for mark in getattr(test, "pytestmark", ()):
            for value in mark.args[1]:
                test(value)
        if not hasattr(test, "pytestmark"):
            test(*map(self.fixture, signature(test).parameters))

    def on_loopback(self, source):
        """Every address in it becomes that of one of the tests' own servers."""
        if re.search(r"\.a?submit\(", source):
            address = self.fixture("temporal").address
            self.fixture("monkeypatch").setenv("TEMPORAL_ADDRESS", address)
            source = re.sub(r'temporal="[^"]*"', f'temporal="{address}"', source)
        if re.search(database := r"postgres(ql)?://[^\s\"']*", source):
            source = re.sub(database, self.fixture("postgres").database(), source)
        return re.sub(r"https?://[^\s\"'/]*", self.fixture("provider").url, source)

    def yaml(self, block):
        keys = set(YAML(typ="safe").load(block.text))
        if "states" in keys:
            self.workflow = block.text
            Workflow.load(_write("workflow.yaml", block.text))
        elif "scenarios" in keys:
            self.agent.eval(_write("scenarios.yaml", block.text), trials=1)
        elif keys & {"default", "rules"}:
            Agent(tools=self.tools, policy=_write("policy.yaml", block.text))
        else:
            assert keys & {"next", "on_error"}, "This is no policy, workflow or part of a state."
            Workflow.load(_write("part.yaml", _workflow_around(block.text, keys)))

    def console(self, block):
        for words in commands(block):
            self.shell(words)

    def shell(self, words):
        match words:
            case ["export", setting] | [setting] if "=" in setting:
                assert _is_read(setting.partition("=")[0]), f"Nothing reads {setting}."
            case [setting, *command] if "=" in setting:
                self.shell([setting])
                self.shell(command)
            case ["make", *rest]:
                targets = {word for word in rest if "=" not in word}
                assert targets <= {*make_targets()}, f"The Makefile has no such target: {targets}"
            case ["pip", "install", wanted]:
                project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
                name, *extras = re.findall(r"[\w.-]+", wanted)
                assert name in (".", project["name"])
                assert {*extras} <= {*project["optional-dependencies"]}
            case ["pytest", *_]:
                done = subprocess.run([sys.executable, "-m", *words], capture_output=True)
                assert done.returncode == 0, done.stdout.decode()
            case ["tellwhy", *arguments, ">", file]:
                _write(file, self.command(arguments))
            case ["tellwhy", *arguments, "&"] | ["tellwhy", *arguments]:
                self.command(arguments)
            case _:
                raise AssertionError(f"Nothing checks this command: {shlex.join(words)}")

    def command(self, arguments):
        if ONLY_PARSED.search(shlex.join(["tellwhy", *arguments])):
            command, rest = subcommand(arguments)
            assert not hasattr(command, "commands"), f"There is no command {arguments}."
            command.make_context("tellwhy", rest)
            return ""
        printed = self.tellwhy([self.filled_in(word, arguments[0]) for word in arguments])
        if arguments[0] == "run":
            self.own_run = Journal().run("last").id
        if arguments[0] == "to-test":  # the page may go on to quote that file
            self.names |= runpy.run_path(arguments[arguments.index("--out") + 1])
        return printed

    def filled_in(self, word, command):
        """A placeholder becomes a real id, and a file that is named holds what the page showed."""
        file = Path(word.partition(":")[0])
        if command != "to-test" and file.suffix in (".py", ".yaml") and not file.exists():
            _write(file, self.script if file.suffix == ".py" else self.workflow)
        if word == "RUN":
            return self.done
        if word == "ID" and command == "resolve":
            paying = scripted(call("pay", account="B-1", amount=5), tools=self.tools)
            return paying.run("Pay 5 to B-1.").approval.id
        if shown := _SHOWN_ID.fullmatch(word):
            self.own_run = self.own_run or Journal().approvals()[0].run_id
            return Journal().run(self.own_run).approval.id if shown[1] else self.own_run
        return word

    def tellwhy(self, arguments):
        """In this process, which has the stand-ins and saves a second a command."""
        capsys, code = self.fixture("capsys"), 0
        capsys.readouterr()
        with patch.multiple(sys, argv=["tellwhy", *arguments], stdin=StringIO("Hello.\n")):
            try:
                main()
            except SystemExit as end:
                code = end.code or 0
        out, errors = capsys.readouterr()
        told = f"tellwhy {shlex.join(arguments)}\n{out}{errors}"
        assert code in (0, EXIT_CODES.get(arguments[0])) and "error:" not in errors, told
        return out


def _workflow_around(part, keys):
    """Its first state has the part's keys, and each state that the part leads to is an end."""
    ends = [state for state in STATES if re.search(rf"\b{state}\b", part)]
    if "next" not in keys:
        part, ends = f"{part}next: last\n", [*ends, "last"]
    first = textwrap.indent(f"tool: lookup_order\nwith: {{order_id: A-100}}\n{part}", "    ")
    others = "".join(f"  {state}: {{end: ok}}\n" for state in ends)
    return f"uses: steps.py\nstart: read\nstates:\n  read:\n{first}{others}"


def _is_read(variable):
    """By tellwhy, or by a library whose own settings these are."""
    sources = (file.read_text("utf-8") for file in ROOT.glob("src/**/*.py"))
    theirs = variable.startswith(("OTEL_", "TEMPORAL_", "PG", "HF_"))
    return theirs or any(re.search(rf"\b{variable}\b", source) for source in sources)


def _write(name, content):
    file, data = Path(name), content.encode() if isinstance(content, str) else content
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(gzip.compress(data) if file.suffix == ".gz" else data)
    return file
