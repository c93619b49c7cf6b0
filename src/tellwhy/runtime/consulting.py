"""Ask a model about a run, outside any run: with the loop's retries, and a count of the cost."""

from collections.abc import Sequence

from tellwhy.core.events import Event, present
from tellwhy.core.jsontext import Json
from tellwhy.core.messages import UserMessage
from tellwhy.core.model import Model, Reply, Request
from tellwhy.evidence.sources import Evidence
from tellwhy.runtime.asking import Asker
from tellwhy.runtime.recorder import Recorder


class Consultant:
    def __init__(self, models: Sequence[Model]) -> None:
        self.requests = 0  # failed attempts among them
        self._replies: list[Json] = []
        recorder = Recorder.begin(None, {}, {"manifest": {}, "prompt": ""})
        recorder.listener = self._count
        self._asker = Asker(models, recorder)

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

    def _count(self, event: Event) -> None:
        self.requests += event.kind == "request"
