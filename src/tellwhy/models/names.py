"""From a model's name to the model. Nothing is loaded or checked until it is first used."""

import os
from collections.abc import Callable, Collection, Sequence

from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Model, Reply, Request
from tellwhy.models.anthropic import AnthropicModel
from tellwhy.models.local.local_model import LocalModel
from tellwhy.models.ollama import OllamaModel
from tellwhy.models.openai_chat import OpenAIModel
from tellwhy.models.openai_responses import OpenAIResponsesModel
from tellwhy.text.json_text import Json

Models = str | Model | Sequence[str | Model]


class _OpenAIByAddress:
    """The Responses API at OpenAI and Azure, and else Chat Completions.

    It chooses for each request, since a program may set its variables after it made its agent.
    """

    def __init__(self, model: str) -> None:
        self._chat, self._responses = OpenAIModel(model), OpenAIResponsesModel(model)
        self.name = self._responses.name = self._chat.name

    @property
    def media_types(self) -> Collection[str]:
        return self._chat.media_types

    def render(self, request: Request) -> Json:
        return (self._responses if self._chat._is_at_openai else self._chat).render(request)

    async def send(self, request: Request, rendered: Json) -> Reply:
        model = self._responses if "input" in rendered else self._chat
        return await model.send(request, rendered)


class _OpenAIChat(OpenAIModel):
    _prefix = "openai-chat"


_HOSTED: dict[str, Callable[[str], Model]] = {
    "openai": _OpenAIByAddress,
    "openai-chat": _OpenAIChat,
    "openai-responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
    "ollama": OllamaModel,
}
_FORMS = "openai:NAME, anthropic:NAME, ollama:NAME, local or local:REPO_OR_PATH"


def resolve(models: Models | None) -> list[Model]:
    """Return the first model, then its fallbacks."""
    if models is None:
        models = os.environ.get("TELLWHY_MODEL", "").strip() or "local"
    listed = models if isinstance(models, list | tuple) else [models]
    if not listed:
        raise UsageError(f"The list of models is empty. Name one as {_FORMS}.")
    return [_resolve(model) for model in listed]


def _resolve(model: object) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        provider, _, name = (part.strip() for part in model.partition(":"))
        if provider.lower() == "local":
            return LocalModel(name or None)
        if provider.lower() in _HOSTED and name:
            return _HOSTED[provider.lower()](name)
    elif lacking := [part for part in ("name", "render", "send") if not hasattr(model, part)]:
        raise UsageError(f"Unknown model {model!r}. It has no {lacking[0]}, as a Model has.")
    raise UsageError(f"Unknown model {model!r}. Write it as {_FORMS}.")
