"""Model objects, for when a name such as "openai:gpt-5" is not enough."""

from tellwhy.models.anthropic import AnthropicModel
from tellwhy.models.openai_chat import OpenAIModel

__all__ = ["AnthropicModel", "OpenAIModel"]
