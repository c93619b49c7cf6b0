"""Find the files, and match each to-do's owner to an address. No name is ever guessed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tellwhy import ToolError, tool
from tellwhy.examples.minutes.mailing import ADDRESS
from tellwhy.examples.minutes.office_files import contacts_in, key, read


class Todo(BaseModel):
    task: str
    owner: str
    deadline: str


class Todos(BaseModel):
    todos: list[Todo]


@tool(effect="read")
def read_meeting(request: str) -> dict[str, Any]:
    """Read the notes that the request names. Its contacts are those named, or contacts.csv."""
    if not (notes := next(files_named(request, "txt|md"), None)):
        raise ToolError("The request names no .txt or .md file that exists. Name the notes.")
    usual = () if ".csv" in request.lower() else (notes.parent, Path())
    candidates = [*files_named(request, "csv|tsv"), *(folder / "contacts.csv" for folder in usual)]
    if not (contacts := next((file for file in candidates if file.is_file()), None)):
        raise ToolError("No contacts found. Name a .csv file, or put contacts.csv by the notes.")
    if not (text := read(notes).strip()):
        raise ToolError(f"{notes} is empty.")
    written = key(text)
    named = dict.fromkeys(name for name, _ in contacts_in(contacts) if key(name) in written)
    return {"notes": text, "contacts": str(contacts), "named": [*named]}


@tool(effect="read")
def address_todos(
    todos: list[Todo], contacts: str, earlier: dict[str, Any] | None, reply: str | None
) -> dict[str, Any]:
    """One mail for each owner, or else a question about the first who is in doubt."""
    book = [(name, mail) for name, mail in contacts_in(Path(contacts)) if ADDRESS.fullmatch(mail)]
    told = dict(earlier["told"]) if earlier else {}
    if earlier and reply and (address := meant(reply, earlier["offered"], book)) is not None:
        told[earlier["about"]] = address
    lists: dict[str, list[Todo]] = {}
    for todo in todos:
        about = key(todo.owner) or todo.task
        if (address := told.get(about, exactly(todo.owner, book))) is None:
            alike = [one for one in book if resembles(todo.owner, one[0])][:9]
            asked = {"question": question(todo, alike), "about": about, "offered": alike}
            return {**asked, "told": told, "mails": []}
        if address:
            lists.setdefault(address, []).append(todo)
    return {"question": None, "told": told, "mails": [mail(*one) for one in lists.items()]}


@tool(effect="read")
def add_to_report(report: str | None, to: str, outcome: str) -> str:
    """Note what became of one mail."""
    return f"{report or ''}\n{to}: {outcome}".strip()


@tool(effect="read")
def sum_up(report: str | None, named: list[str], todos: list[Todo]) -> str:
    """A model may miss a to-do, so say who is in the notes and was given none."""
    owners = {key(todo.owner) for todo in todos}
    idle = ", ".join(name for name in named if key(name) not in owners)
    doubt = idle and f"\nIn the notes, but with no to-do found: {idle}. Check that."
    return (report or "There are no to-dos to send.") + doubt


def files_named(request: str, endings: str) -> Iterator[Path]:
    """Chinese has no spaces to end a name, and a name may hold spaces, so each start is tried."""
    for ending in re.finditer(rf"\.({endings})(?![a-z])", request[:2000], re.IGNORECASE):
        for start in range(max(ending.start() - 250, 0), ending.start()):
            in_a_path = start and re.match(r"[\w/\\.~-]", request[start - 1], re.ASCII)
            with suppress(OSError, ValueError, RuntimeError):
                file = Path(request[start : ending.end()]).expanduser()
                if not in_a_path and file.is_file():
                    yield file
                    break


def exactly(name: str, book: list[tuple[str, str]]) -> str | None:
    found = {mail.lower(): mail for known, mail in book if key(known) == key(name)}
    return found.popitem()[1] if len(found) == 1 else None


def resembles(owner: str, name: str) -> bool:
    """As 小王 and 王总 resemble 王芳, and a first name the whole one."""
    short = key(owner).strip("小老总工姐哥")
    return bool(short) and (short in key(name) or key(name) in short)


def meant(reply: str, offered: list[list[str]], book: list[tuple[str, str]]) -> str | None:
    """An address, "" for nobody, or None if the reply settles nothing."""
    if key(reply) in ("skip", "跳过"):
        return ""
    numbered = {str(number): mail for number, (_, mail) in enumerate(offered, 1)}
    return reply if ADDRESS.fullmatch(reply) else numbered.get(key(reply)) or exactly(reply, book)


def question(todo: Todo, alike: list[tuple[str, str]]) -> str:
    who = f"Who is “{todo.owner}”, the owner of" if todo.owner.strip() else "Who owns"
    choices = "".join(f" {n}: {name} <{mail}>." for n, (name, mail) in enumerate(alike, 1))
    ways = "a contact's name, an address, or skip"
    if alike:
        ways = f"a number, {ways}"
    return f"{who} “{todo.task}”?{choices} Reply with {ways}."


def mail(to: str, todos: list[Todo]) -> dict[str, str]:
    chinese = re.search("[\u4e00-\u9fff]", todos[0].task)
    subject, due = ("会议待办", "（截止：{}）") if chinese else ("Your to-dos", " (due: {})")
    lines = (f"- {one.task}{due.format(one.deadline) if one.deadline else ''}" for one in todos)
    return {"to": to, "subject": subject, "body": "\n".join(lines)}
