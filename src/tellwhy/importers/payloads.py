"""Find the messages and tools in the body of any provider's request or response."""

from typing import Any

from tellwhy.importers.chat_logs import is_message
from tellwhy.importers.tool_definitions import read_tools
from tellwhy.importers.transcript import as_list, first, has, head
from tellwhy.text.json_text import Json

MESSAGES = ("messages", "input", "contents")


def request_messages(request: Json) -> list[Any]:
    """List a request's messages, after its system prompt."""
    messages = first(request, "traj", *MESSAGES)
    if isinstance(messages, str) and request.keys() & {"input", "contents"}:
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        raise ValueError("its messages are not a list")
    names = ("system", "instructions", "systemInstruction", "system_instruction")
    prompt = first(request, *names) or first(_config(request), *names)
    if not prompt:
        return messages
    content = prompt["parts"] if has(prompt, "parts") else prompt
    return [{"role": "system", "content": content}, *messages]


def request_tools(request: Json) -> list[Json]:
    return read_tools(request.get("tools") or _config(request).get("tools"))


def reply_messages(response: Json) -> list[Any]:
    """List what a response says, with its usage. The list is empty if the shape is unknown."""
    if is_message(response):
        return [response]
    if choices := response.get("choices"):
        return [response | choices[0] | choices[0]["message"]]
    if has(response.get("message"), "role"):  # one choice alone, or Ollama's reply
        return [response | response["message"]]
    if has(output := response.get("output"), "message"):
        return [_of_bedrock(response, output["message"])]
    candidate = head(response.get("candidates")) or response
    if has(candidate.get("content"), "parts"):
        return [_of_gemini(response, candidate)]
    return as_list(response.get("output"))


def _config(request: Json) -> Json:
    """Return the settings that Google's SDK and Bedrock keep apart."""
    config = first(request, "config", "toolConfig")
    is_theirs = "contents" in request or "toolConfig" in request
    return config if is_theirs and isinstance(config, dict) else {}


def _of_bedrock(response: Json, message: Json) -> Json:
    counts = response.get("usage") or {}
    usage = {
        "input_tokens": counts.get("inputTokens"),
        "output_tokens": counts.get("outputTokens"),
        "cache_read_input_tokens": counts.get("cacheReadInputTokens"),
        "cache_creation_input_tokens": counts.get("cacheWriteInputTokens"),
    }
    return message | {"usage": usage, "stop_reason": response.get("stopReason")}


def _of_gemini(response: Json, candidate: Json) -> Json:
    counts = first(response, "usageMetadata", "usage_metadata") or {}
    said = first(counts, "candidatesTokenCount", "candidates_token_count")
    thought = first(counts, "thoughtsTokenCount", "thoughts_token_count")
    return {
        "role": "assistant",
        "parts": candidate["content"]["parts"],
        "model": first(response, "modelVersion", "model_version"),
        "finish_reason": first(candidate, "finishReason", "finish_reason"),
        "usage": {
            "input_tokens": first(counts, "promptTokenCount", "prompt_token_count"),
            "output_tokens": (said or 0) + thought if thought else said,
        },
    }
