"""Ask a model about a run: on record, with the loop's retries, and with a count of the cost."""

from collections.abc import Sequence

from tellwhy.core.events import present
from tellwhy.core.jsontext import Json
from tellwhy.core.messages import UserMessage
from tellwhy.core.model import Model, Reply, Request
from tellwhy.evidence.sources import Evidence
from tellwhy.runtime.asking import Asker
from tellwhy.runtime.request_logs import RequestLog


class Consultant:
    def __init__(self, models: Sequence[Model], log: RequestLog) -> None:
        self._replies: list[Json] = []
        self._asker = Asker(models, log)

    async def ask(self, request: Request) -> tuple[Reply, Json]:
        reply, measures = await self._asker.ask(request)
        self._replies.append(measures)
        return reply, measures

    async def tell(
        self, briefing: str, text: str, output: Json | None = None
    ) -> tuple[Reply, Json]:
        """One question, with no tools."""
        asked = [UserMessage(text)]
        return await self.ask(
            Request(1, briefing, [], asked, "off", output, Evidence("").trace, None)
        )

    @property
    def spent(self) -> Json:
        """A total is left out unless every reply told its share."""
        names = ("input_tokens", "output_tokens", "cost") if self._replies else ()
        known = [name for name in names if all(name in reply for reply in self._replies)]
        return present(**{name: sum(reply[name] for reply in self._replies) for name in known})
