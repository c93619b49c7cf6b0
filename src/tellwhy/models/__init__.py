"""Model objects, for when a name such as "openai:gpt-5" is not enough."""

from tellwhy.models.hosted.anthropic import AnthropicModel
from tellwhy.models.hosted.openai import OpenAIModel

__all__ = ["AnthropicModel", "OpenAIModel"]
