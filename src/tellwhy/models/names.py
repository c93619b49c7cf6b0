"""From a model's name to the model. Nothing is loaded or checked until it is first used."""

import os
from collections.abc import Callable, Sequence

from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Model
from tellwhy.models.anthropic import AnthropicModel
from tellwhy.models.local.local_model import LocalModel
from tellwhy.models.openai_chat import OllamaModel, OpenAIModel

Models = str | Model | Sequence[str | Model]

_HOSTED: dict[str, Callable[[str], Model]] = {
    "openai": OpenAIModel,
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
    raise UsageError(f"Unknown model {model!r}. Write it as {_FORMS}.")
