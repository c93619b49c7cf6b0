"""Find runs: by what a user calls one, or by what they have in common."""

from tellwhy.errors import UsageError
from tellwhy.storage import leases, liveness, rollups
from tellwhy.storage.db.database import Database
from tellwhy.text.json_text import Json, encodable
from tellwhy.text.recorded import english

_LAST_SEQ = "(SELECT max(seq) FROM events WHERE run_id = s.id)"


class RunQueries(Database):
    def now(self) -> float:
        """Return the time by the database's clock, by which leases expire and runs are due."""
        return self._reader.use(lambda connection: connection.now())

    def has(self, run_id: str) -> bool:
        return bool(self.select("SELECT 1 FROM events WHERE run_id = ? LIMIT 1", encodable(run_id)))

    def find(self, name: str) -> str:
        """Return a run's id, given that, its start, `last`, or an imported run's own id."""
        if not isinstance(name, str):
            raise UsageError(f"Name the run by its id, not with a {type(name).__name__}.")
        prefix = encodable(name).strip().lower()
        if prefix == "last":
            rows = self.select(
                "SELECT id FROM runs WHERE parent_step IS NULL ORDER BY recorded_at DESC LIMIT 1"
            )
        else:
            rows = self.select(
                "SELECT run_id FROM events WHERE run_id >= ? AND run_id < ? AND seq = 1 LIMIT 4",
                prefix,
                prefix and prefix + "~",
            )
        query = "SELECT id FROM runs WHERE external_id = ? LIMIT 4"
        ids = [str(row[0]) for row in rows or self.select(query, encodable(name))]
        if not ids:
            raise UsageError(
                english(
                    "error",
                    "There is no run {name} in {location}. `tellwhy runs` lists them.",
                    name=repr(name),
                    location=self.location,
                )
            )
        if len(ids) > 1:
            raise UsageError(
                english(
                    "error",
                    "Several runs begin with {name}: {ids}. Type more of it.",
                    name=repr(name),
                    ids=", ".join(ids),
                )
            )
        return ids[0]

    def root(self, name: str) -> str:
        """Return the top run of the named one's team: itself, unless it is a sub-agent's."""
        id = self.find(name)
        query = "SELECT parent_id FROM runs WHERE id = ? AND parent_step IS NOT NULL"
        parents = self.select(query, id)
        return self.root(parents[0][0]) if parents else id

    def agents(self) -> list[str]:
        query = "SELECT agent FROM tallies WHERE hour = '' AND measure = 'start' AND times > 0"
        return sorted(row[0] for row in self.select(query))

    def runs(self, limit: int, agent: str | None = None, status: str | None = None) -> list[Json]:
        """Return rows of the `runs` view, newest first."""
        rows = self.select(
            "SELECT * FROM runs WHERE agent = coalesce(?, agent) AND status = coalesce(?, status)"
            " ORDER BY recorded_at DESC LIMIT ?",
            agent,
            status,
            limit,
        )
        return [dict(row) for row in rows]

    def run(self, run_id: str) -> Json:
        """Return one row of the `runs` view."""
        return dict(self.select("SELECT * FROM runs WHERE id = ?", run_id)[0])

    def ids(self, since: str = "", agent: str | None = None) -> list[str]:
        """Return the runs' ids, oldest first."""
        query = (
            "SELECT id FROM runs WHERE coalesce(started_at, recorded_at) >= ?"
            " AND agent = coalesce(?, agent) ORDER BY recorded_at"
        )
        return [row[0] for row in self.select(query, since, agent)]

    def successor(self, run_id: str, seq: int) -> str | None:
        """Return the run that began or was resumed next in its conversation after this launch."""
        query = """SELECT run_id FROM events WHERE (kind = 'run_started' OR kind = 'resumed')
            AND json_extract(facts, '$.follows') = ?"""
        rows = self.select(query, f"{run_id}-{seq}")
        return rows[0][0] if rows else None

    def conversation(self, key: str, limit: int = 2**31) -> list[str]:
        """Return a conversation's runs, the latest first."""
        query = (
            "SELECT run_id FROM events WHERE json_extract(facts, '$.conversation') = ?"
            " AND kind = 'run_started' ORDER BY json_extract(facts, '$.turn') DESC LIMIT ?"
        )
        return [row[0] for row in self.select(query, key, limit)] if self.exists() else []

    def corrected(self, agent: str, limit: int) -> list[str]:
        """Return the runs whose reflection a person has corrected, the latest first."""
        query = (
            "SELECT c.run_id FROM events c JOIN runs ON id = c.run_id WHERE c.kind = 'correction'"
            " AND agent = ? GROUP BY c.run_id ORDER BY max(c.time) DESC LIMIT ?"
        )
        return [row[0] for row in self.select(query, agent, limit)]

    def with_the_same_request(self, run_id: str, newest: int, limit: int) -> list[str]:
        """Of the `newest` runs, return the others that this one's agent answered when so asked."""
        query = """SELECT other.id FROM (SELECT id, agent, request, status, parent_id, recorded_at
                FROM summaries ORDER BY recorded_at DESC LIMIT ?) other
            JOIN summaries own ON own.agent = other.agent AND own.request = other.request
            WHERE own.id = ? AND other.id != own.id AND other.status = 'done'
            AND other.parent_id IS NULL ORDER BY other.recorded_at DESC, other.id LIMIT ?"""
        return [row[0] for row in self.select(query, newest, run_id, limit)]

    def awaiting_human(self) -> dict[str, int]:
        """Return the runs that may need a person, each with its last seq.

        They wait, or ended with a write of unknown outcome, or lost their process in a write.
        """
        query = (
            f"SELECT id FROM summaries WHERE {rollups.OPEN} AND status = 'waiting' UNION"
            f" SELECT id FROM summaries WHERE unsettled > 0 AND NOT ({rollups.OPEN})"
        )
        rows = self.select(f"SELECT s.id, {_LAST_SEQ} FROM ({query}) s")
        running = self.select(
            f"SELECT s.id, {_LAST_SEQ}, l.holder, l.expires FROM summaries s"
            f" LEFT JOIN leases l ON l.run_id = s.id WHERE {rollups.OPEN} AND status = 'running'"
            " AND imported = 0 AND EXISTS (SELECT 1 FROM events WHERE run_id = s.id"
            """ AND step >= s.steps AND kind = 'call' AND instr(facts, '"write"') > 0)"""
        )
        now = self.now()
        rows += (row for row in running if not leases.is_held(row[2], row[3], now))
        return {row[0]: row[1] for row in rows}

    def last_seq(self, run_id: str) -> int:
        return int(self.select("SELECT max(seq) FROM events WHERE run_id = ?", run_id)[0][0])

    def is_held(self, run_id: str) -> bool:
        """Tell whether a process is at work on a run."""
        rows = self.select("SELECT holder, expires FROM leases WHERE run_id = ?", run_id)
        return any(leases.is_held(holder, expires, self.now()) for holder, expires in rows)

    def left_uncounted(self) -> list[str]:
        """Return the runs whose process is known to have died before it had counted its events."""
        rows = self.select(
            "SELECT s.id, l.holder FROM summaries s LEFT JOIN leases l ON l.run_id = s.id"
            f" WHERE {rollups.OPEN} AND s.counted < {_LAST_SEQ}"
        )
        return [id for id, holder in rows if not holder or liveness.state_of(holder) == "gone"]

    def judged(self, agent: str | None) -> list[str]:
        """Return the runs that have feedback."""
        query = (
            "SELECT id FROM runs WHERE agent = coalesce(?, agent)"
            " AND id IN (SELECT run_id FROM feedback)"
        )
        return [row[0] for row in self.select(query, agent)]

    def counted(self, run_id: str) -> int:
        """Return the seq up to which a run's events are in the tallies."""
        rows = self.select("SELECT counted FROM summaries WHERE id = ?", run_id)
        return int(rows[0][0]) if rows else 0
