"""What the journal needs of a database.

Queries are SQLite's SQL, kept to what `postgres_dialect` can translate.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tellwhy.errors import JournalError
from tellwhy.text.json_text import Json
from tellwhy.text.recorded import english

PATIENCE = 30  # seconds to wait for a locked file

Parameters = Sequence[Any] | Mapping[str, Any]


class NoJournal(JournalError):
    """There is none yet, or another process is only just making it."""


class Busy(JournalError):
    """Another holds the journal, and nothing was done. It can be tried again."""

    @classmethod
    def at(cls, place: object) -> "Busy":
        return cls(
            english(
                "error",
                "Cannot use the journal {place}: database is locked. Another program holds "
                "it. Close that and try again.",
                place=place,
            )
        )


class Duplicate(JournalError):
    """A row's key is taken."""


class Unreadable(JournalError):
    """The database or its tables are damaged. `problem` is what it said."""

    def __init__(self, message: str, problem: str) -> None:
        super().__init__(message)
        self.problem = problem


class Unreachable(JournalError):
    """The server did not come back in time."""


class Vector(bytes):
    """Little-endian half floats."""


class Record(Protocol):
    """A row, by position or by name."""

    def __getitem__(self, key: int | str, /) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...
    def keys(self) -> list[str]: ...


class Connection(Protocol):
    @property
    def reusable(self) -> bool:
        """Whether it will see later changes, and so is worth keeping."""

    def now(self) -> float:
        """Return the time by the database's clock, which all its processes share."""

    def select(self, query: str, parameters: Parameters = (), /) -> list[Record]: ...
    def execute(self, query: str, parameters: Parameters = (), /) -> object: ...
    def executemany(self, query: str, rows: Iterable[Parameters], /) -> object: ...

    def begin(self, *, durable: bool) -> None:
        """Begin to write. A commit survives a killed process, and if `durable` a power cut.

        It does not wait for a SQLite file's lock, but raises `Busy`.
        """

    def attempt(self, query: str, parameters: Parameters, durable: bool, /) -> bool:
        """Run one statement as a transaction, and tell whether it wrote. It may be declined."""

    def lock(self, name: str) -> None:
        """Make any other transaction that locks `name` wait until this one ends."""

    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...

    def format(self) -> int:
        """Return the version of the journal's format."""

    def snapshot(self) -> None:
        """From now on, read everything as it is at this moment."""

    def scan(self, query: str) -> Iterator[Sequence[Any]]:
        """Stream rows of the snapshot, which are never all held at once."""

    def schema_damage(self) -> Iterator[str]:
        """Yield what is wrong with the database itself, such as a view that was edited."""

    def user_query(self, query: str, seconds: float) -> tuple[list[str], list[Json]]:
        """Run a user's query, which may only read. The connection is of no use afterwards."""

    def size(self) -> int:
        """Return the journal's size in bytes."""

    def purge(self, *, rewrite: bool) -> bool:
        """Leave nothing that was deleted in the tables' files. False if some may be left.

        To `rewrite` gives the space back too, and other writers wait for it.
        """
