"""Where a journal is: in a file, or on a server whose password is never shown."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tellwhy.errors import UsageError
from tellwhy.text import known_secrets
from tellwhy.text.files import path_of
from tellwhy.text.language import NP_
from tellwhy.text.recorded import english

ELSEWHERE = NP_("advice", "choose another with --db or TELLWHY_DB")

_URL = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>[^@?]*)(?:\?(?P<options>[^@]*))?"
)


@dataclass(frozen=True, repr=False)
class Server:
    url: str
    shown: str
    passwords: tuple[str, ...]

    def __repr__(self) -> str:
        return self.shown

    def without_passwords(self, message: str) -> str:
        for password in self.passwords:
            message = message.replace(f'"{password}"', "the password")
        return message.replace(self.url, self.shown)


Location = Path | Server
Db = str | os.PathLike[str] | Server


def locate(db: Db | None) -> Location:
    """Find the journal that `db` or TELLWHY_DB names. No error quotes a password."""
    if isinstance(db, Server):
        return db
    name = os.fspath(db or os.environ.get("TELLWHY_DB") or "tellwhy.db")
    if re.search(r"://|^\s*postgres(ql)?:/|(^|\s)(host|dbname|password)=", name):
        return _server(name.strip())
    if name == ":memory:":
        raise UsageError(
            english("error", "The journal must outlive the run. Give a file's path, not :memory:.")
        )
    return path_of(name).absolute()


def _server(url: str) -> Server:
    url = re.sub(r"(?i)^postgres(ql)?(\+\w+)?://", "postgresql://", url)  # SQLAlchemy's names too
    if not url.startswith("postgresql://"):
        raise UsageError(
            english(
                "error", "The journal is a SQLite file's path, or a URL that begins postgresql://."
            )
        )
    if not (parts := _URL.fullmatch(url)):
        raise UsageError(
            english(
                "error",
                "That URL is not postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a "
                "password, write @ as %40 and / as %2F.",
            )
        )
    given = [parts["password"], *re.findall(r"password=([^&]*)", parts["options"] or "")]
    passwords = tuple(form for one in given if one for form in (one, unquote(one)))
    for password in passwords:
        known_secrets.note(password)
    user = f"{parts['user']}@" if parts["user"] else ""
    return Server(url, f"postgresql://{user}{parts['place']}", passwords)
