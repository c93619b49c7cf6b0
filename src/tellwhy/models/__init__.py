"""Model objects, for when a name such as "openai:gpt-6.1-terra" is not enough."""

from tellwhy.errors import ModelError
from tellwhy.events.model_protocol import Model, ProposedCall, Reply, Request, Usage
from tellwhy.models.anthropic import AnthropicModel
from tellwhy.models.openai_chat import OpenAIModel
from tellwhy.models.openai_responses import OpenAIResponsesModel

__all__ = [
    "AnthropicModel",
    "Model",
    "ModelError",
    "OpenAIModel",
    "OpenAIResponsesModel",
    "ProposedCall",
    "Reply",
    "Request",
    "Usage",
]
