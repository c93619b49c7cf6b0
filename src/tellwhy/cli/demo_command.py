"""The command that shows recorded conversations, and needs no model."""

import gzip
import tempfile
import threading
import webbrowser
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from tellwhy.cli.options import AsJson
from tellwhy.cli.output import page_width, say, show, show_json
from tellwhy.cli.server_commands import Port, import_viewer
from tellwhy.errors import UsageError
from tellwhy.explain.report import conversation_report
from tellwhy.explain.terminal import render_conversation
from tellwhy.journal import Journal
from tellwhy.storage import conversation_keys
from tellwhy.text.files import path_of
from tellwhy.text.json_text import Json
from tellwhy.text.language import N_, _
from tellwhy.text.recorded import english

RECORDING = "examples/recording.db.gz"  # which scripts/record_demo.py makes
CONVERSATIONS = {
    "espresso": N_("A refund that the policy blocks, with its tested cause"),
    "lamp": N_("A refund whose amount is traced to an earlier turn"),
    "茶壶": N_("A refund in Chinese, which a supervisor approves"),
    "invoice": N_("An injected note, whose payment waits for you to deny it"),
}
_LABEL = N_(
    "This is a recording of conversations that the local model, SmolLM3-3B, really had. "
    "No model is running."
)


def demo(
    port: Port = 0,
    viewer: Annotated[bool, typer.Option(help="Serve the viewer until Ctrl-C.")] = True,
    browser: Annotated[bool, typer.Option(help="Open the viewer in a browser.")] = True,
    db: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Keep the recording in this new file, for `why` or `sql`."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show recorded conversations, with no model and no download."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        journal = _unpacked(path_of(db) if db else Path(folder, "demo.db"))
        reports = [_report(journal, name) for name in CONVERSATIONS]
        if as_json:
            return show_json(reports)
        say((_(_LABEL), "yellow"), "\n")
        show(render_conversation(reports[0], width=page_width()))
        say()
        for name, about in CONVERSATIONS.items():
            say((name, "cyan"), _(": {about}", about=_(about)))
        if not viewer:
            return None
        access, serve = import_viewer()

        def on_ready(address: str) -> None:
            say("\n", _("The viewer shows them all, until you press Ctrl-C:"))
            print(address := f"{address}&view=conversations", flush=True)
            if browser:
                _open(address)

        return serve(journal, "127.0.0.1", port, access([], None, None, []), None, on_ready, _LABEL)


def _unpacked(file: Path) -> Journal:
    try:
        with file.open("xb") as copy:
            copy.write(gzip.decompress(files("tellwhy").joinpath(RECORDING).read_bytes()))
    except OSError as error:
        raise UsageError(
            english(
                "error",
                "Cannot make {file}: {why}. --db names a new file.",
                file=file,
                why=error.strerror,
            )
        ) from None
    return Journal(file)


def _report(journal: Journal, conversation: str) -> Json:
    store = journal._store
    turns = store.conversation(conversation_keys.find(store, conversation) or "")[::-1]
    return conversation_report([*map(store.load, turns)])


def _open(address: str) -> None:
    """Open a window. A browser in the terminal would keep the server from starting."""
    with suppress(webbrowser.Error):
        if type(found := webbrowser.get()) is not webbrowser.GenericBrowser:
            threading.Thread(target=found.open, args=[address], daemon=True).start()
