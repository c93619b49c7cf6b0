"""A model whose decisions follow from what it is shown, by rules that a test can hide."""

from tellwhy.events.messages import AssistantMessage
from tellwhy.events.model_protocol import ProposedCall, Reply, Usage


class Obedient:
    """`decide` gets all the text of the context, and returns (tool, arguments) or an answer."""

    name = "obedient"

    def __init__(self, decide, reason="The customer is a loyal member.", first=()):
        self.decide, self.reason, self.first, self.requests = decide, reason, first, []

    def render(self, request):
        return {}

    async def send(self, request, rendered):
        shown = [m.text for m in request.messages if not isinstance(m, AssistantMessage)]
        self.requests.append("\n".join([request.instructions, *shown]))
        at = request.step - 1
        made = self.first[at] if at < len(self.first) else self.decide(self.requests[-1])
        usage = Usage(100, 10, 0.001)
        if at > len(self.first) or isinstance(made, str):
            return Reply(text="Finished." if at > len(self.first) else made, usage=usage)
        arguments = made[1] | {"_why": {"reason": self.reason}}
        return Reply(calls=[ProposedCall(made[0], arguments)], usage=usage)
