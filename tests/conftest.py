import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import expect, sync_playwright
from support import launcher, needs, servers
from support.provider import Hook, Provider
from support.serving import serving

from tellwhy import TellwhyError, threads
from tellwhy.events.kinds import Reflection
from tellwhy.models.local.find_weights import find_weights
from tellwhy.storage.hash_chain import HashChain

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}
AT_START = ("PYTHON", "LC_")  # settings that only a new interpreter heeds
AS_BEGUN = set(os.environ.items())
SERVER_FIXTURES = ("postgres", "pgvector", "temporal")


def pytest_configure(config):
    for name in SERVER_FIXTURES:
        config.addinivalue_line("markers", f"{name}: uses the fixture {name}")


def pytest_itemcollected(item):
    """Mark a test with the servers that it needs, so that `-m` can choose by them."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for name in SERVER_FIXTURES:
        if name in item.fixturenames or parameters.get("database") == name:
            item.add_marker(name)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test has its own folder and journal, and no way to reach a real provider."""
    for name in list(os.environ):
        if name.startswith(("TELLWHY_", "OPENAI_", "ANTHROPIC_", "OLLAMA_")):
            monkeypatch.delenv(name)
    for name in ("COLUMNS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LANGUAGE", "en")
    monkeypatch.setattr(threads, "FIRST_WAIT", 0.001)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def declared_keys(monkeypatch):
    """Fail a test in whose process an event is written with a key that its kind lacks."""
    seal, written = HashChain.seal, set()

    def watched(chain, event, body):
        written.update((type(event), "facts", key) for key in event.facts)
        if not isinstance(event, Reflection):  # whose body is its whole report
            written.update((type(event), "body", key) for key in event.body)
        return seal(chain, event, body)

    monkeypatch.setattr(HashChain, "seal", watched)
    yield
    kinds = {kind for kind, _, _ in written}
    declared = {(kind, field.part, field.key) for kind in kinds for field in kind.fields.values()}
    assert not written - declared, "Declare these keys in events/kinds.py."


@pytest.fixture(scope="session")
def postgres():
    """Shared by the tests. One that crashes a server starts its own, which syncs to disk."""
    needs.postgres()
    with servers.Postgres(fsync=False) as server:
        yield server


@pytest.fixture
def pgvector(postgres):
    if not postgres.has_pgvector:
        needs.skip_outside_ci("pgvector 0.7 or newer is not installed")


@pytest.fixture(scope="session")
def temporal():
    needs.program("temporal")
    with servers.Temporal() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, workplace, monkeypatch):
    """The contract: a test that uses this holds on both databases."""
    if request.param == "postgres":
        monkeypatch.setenv("TELLWHY_DB", request.getfixturevalue("postgres").database())
    return request.param


@pytest.fixture
def provider(monkeypatch):
    """A loopback server that stands in for every hosted provider."""
    with Provider() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-test-0123456789")
        monkeypatch.setenv("OLLAMA_HOST", server.url.removeprefix("http://"))
        yield server


@pytest.fixture
def hook():
    with Hook() as server:
        yield server


@pytest.fixture
def tellwhy():
    """The command, as a process of its own."""

    def command(*arguments, code=0, **environment):
        if environment or any(
            name.startswith(AT_START) for name, _ in os.environ.items() - AS_BEGUN
        ):
            done = subprocess.run(
                [sys.executable, "-m", "tellwhy", *arguments],
                env=os.environ | environment,
                capture_output=True,
                encoding="utf-8",
                stdin=subprocess.DEVNULL,
                timeout=600,
            )
        else:
            done = launcher.run(arguments, dict(os.environ))
        assert "Traceback (most recent call last)" not in done.stderr
        assert done.returncode == code, done.stderr
        return done

    return command


@pytest.fixture
def site(request):
    if "database" in request.fixturenames:  # which names the journal, so has to come first
        request.getfixturevalue("database")
    with serving() as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    path = needs.program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    yield page
    page.context.close()
    assert not faults


@pytest.fixture(scope="session")
def weights():
    try:
        return find_weights(needs.SMALLEST)
    except TellwhyError as error:
        return needs.skip_outside_ci(f"{needs.SMALLEST} could not be fetched: {error}")
