"""A kind of event is declared once, and all that is done with its fields follows from that."""

import gzip
import json
import re
from pathlib import Path
from typing import Any, Literal, get_type_hints

import pytest
from support.journal import column, events_of, in_files, sql
from support.shop import scripted

from tellwhy import Journal
from tellwhy.events.event import KINDS, BaseEvent, Name, content, fact
from tellwhy.gate.recorder import Recorder
from tellwhy.replay.to_test import fixture_of

CASES = Path(__file__).absolute().parent.parent / "cases"
KEY = "sk-proj-" + "a1B2c3D4" * 6


@pytest.fixture
def Note():
    """A new kind, of which nothing else knows."""

    class Note(BaseEvent, kind="note"):
        pages: int = fact()
        seconds: float = fact(default=0.0, replayed=False)
        text: str = content(erased="")
        author: str | None = content(default=None, masked=False)
        draft: str | None = content(default=None, replayed=False)

    yield Note
    del KINDS["note"]


def run_with(event, **settings):
    """Add the event to a new run, and return the run's id."""
    id = scripted("Hello.", **settings).run("Hi").id
    with Recorder.reopen(Journal()._store, id) as recorder:
        recorder.record(1, event)
        recorder.commit(last=True)
    return id


def stored_note():
    return json.loads(*column("SELECT body FROM events WHERE kind = 'note'"))


@pytest.mark.parametrize(
    "annotation", [str, str | None, list[str], dict[Name, str], dict[str, int], list, Any, bytes]
)
def test_a_fact_that_may_hold_text_is_refused(annotation):
    with pytest.raises(TypeError, match=r"Leak\.said may hold text"):

        class Leak(BaseEvent, kind="leak"):
            said: annotation = fact()

    assert "leak" not in KINDS


def test_a_field_with_no_declaration_is_refused():
    with pytest.raises(TypeError, match=r"Declare Bare\.said"):

        class Bare(BaseEvent, kind="bare"):
            said: str

    with pytest.raises(TypeError, match=r"Declare Plain\.said"):

        class Plain(BaseEvent, kind="plain"):
            said: str = ""


def test_every_fact_is_a_name_a_status_or_a_number():
    def is_safe(annotation):
        if annotation in (Name, int, float, bool, type(None)):
            return True
        if getattr(annotation, "__origin__", None) is Literal:
            return True
        return hasattr(annotation, "__args__") and all(map(is_safe, annotation.__args__))

    for kind in KINDS.values():
        annotations = get_type_hints(kind, include_extras=True)
        for name, field in kind.fields.items():
            assert field.part == "body" or is_safe(annotations[name]), (kind, name)


def test_a_new_kind_is_masked_as_it_declares(Note):
    run_with(Note(pages=2, text="Ask ann@example.com", author="bo@example.com"), mask=True)

    assert re.fullmatch(r"Ask \[EMAIL_\w{8}\]", stored_note()["text"])
    assert stored_note()["author"] == "bo@example.com"
    assert not in_files("ann@example.com")


def test_a_new_kind_has_its_keys_hidden_in_every_field(Note):
    run_with(Note(pages=2, text=f"Use {KEY}", author=KEY))

    hidden = stored_note()["author"]
    assert re.fullmatch(r"\[KEY_\w{8}\]", hidden) and stored_note()["text"] == f"Use {hidden}"
    assert not in_files(KEY)


def test_a_new_kind_loses_its_content_and_keeps_its_facts_when_erased(Note):
    id = run_with(Note(pages=2, text="The blue teapot", author="Annabel"))
    assert in_files("blue teapot")

    Journal().erase(id, by="support")

    (note,) = (event for event in events_of(id) if isinstance(event, Note))
    assert (note.pages, note.text, note.author) == (2, "", None)
    assert not in_files("blue teapot", "Annabel") and Journal().verify().ok


def test_a_new_kind_is_blank_in_the_read_only_view(Note):
    id = run_with(Note(pages=2, text="The blue teapot", author="Annabel"))

    outline = Journal()._store.load_facts(id)

    assert (outline.last.facts, outline.last.body) == ({"pages": 2}, {"text": ""})


def test_a_recording_holds_of_a_new_kind_what_it_declares(Note):
    events = events_of(run_with(Note(pages=2, seconds=1.5, text="Kept", draft="Left out")))

    kept = json.loads(fixture_of(events))["events"]
    Note.is_replayed = False
    without = json.loads(fixture_of(events))["events"]

    assert (kept[-1]["facts"], kept[-1]["body"]) == ({"pages": 2}, {"text": "Kept"})
    assert without == kept[:-1]


@pytest.mark.parametrize("journal", ["release/sqlite.db.gz", "formats/1.db.gz"])
def test_the_kinds_and_keys_of_format_1_are_still_declared(journal):
    Path("tellwhy.db").write_bytes(gzip.decompress((CASES / journal).read_bytes()))
    stored = {
        (kind, part, key)
        for part in ("facts", "body")
        for kind, key in sql(f"SELECT kind, key FROM events, json_each(events.{part})")
        if (kind, part) != ("reflection", "body")  # which is its whole report
    }
    declared = {(name, f.part, f.key) for name, kind in KINDS.items() for f in kind.fields.values()}

    assert len(stored) > 50
    assert stored - declared <= {("request", "body", "packed")}  # which is how pruning stores one
