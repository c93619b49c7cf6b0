"""The local model's prompt, and the grammars that leave it no way to write malformed JSON.

The prompt is worked examples, then this run as the same plain transcript. It is far shorter than
a chat template's tool listing, and works with any GGUF. What users and tools wrote is quoted as
JSON, so it cannot pass for a line of the transcript.
"""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from tellwhy.events.memories import MEMORY_TOOLS
from tellwhy.events.messages import AssistantMessage, Message, ToolResult, UserMessage
from tellwhy.events.model_protocol import Request, ToolSpec
from tellwhy.text.json_schema import branches, type_name
from tellwhy.text.json_text import Json, dumps, encodable

REPLY, ASK, NO_TOOL = "reply", "ask", "none"
GOAL, LACKING, ACTION = "Final tool:", "Not given:", "Action:"
NOTHING = "nothing"
TEXT: Json = {"type": "string", "minLength": 1}
TEXTS: Json = {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 6}

_DEEPEST = 6
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


@cache
def primer(name: str = "primer.txt") -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def keeps_memory(request: Request) -> bool:
    return {*MEMORY_TOOLS} <= {tool.name for tool in request.tools}


def header(request: Request) -> str:
    """Return the part of the prompt that is the same in all of an agent's runs."""
    lines = ["# Conversation"]
    if request.instructions.strip():
        lines.append(f"Instructions: {request.instructions.strip()}")
    if request.output:
        lines.append(f"Reply with: {type_name(request.output, request.output)}")
    lines += ["Tools:" if request.tools else "Tools: none", *map(_tool, request.tools)]
    # Without these, it calls a tool only when it is asked to, and nobody asks to be remembered.
    examples = primer("memory_primer.txt") if keeps_memory(request) else ""
    return primer() + examples + encodable("\n".join(lines)) + "\n"


def transcript(request: Request) -> str:
    lines = (line for message in request.messages for line in _lines(message))
    return header(request) + encodable("".join(f"{line}\n" for line in lines))


def alias(tool: str) -> str:
    """Return a tool's name in the transcript, where three words have a meaning of their own."""
    return f"{tool}_tool" if tool in (REPLY, ASK, NO_TOOL) else tool


def json_grammar(schema: Json, *, labelled: bool = False) -> str:
    """Allow a space, a JSON value and a line break, after `(label)` if `labelled`.

    The line break must be allowed: it often shares a token with the closing quote.
    """
    value = json.dumps(_shape(schema, schema) | {"x-guidance": _LAYOUT})
    label = r' "(" /[^()"\n]{1,40}/ ") "' if labelled else ""
    return f'%llguidance {{}}\nstart: " "{label} value /\\n\\n?/\nvalue: %json {value}'


def literal_grammar(text: str) -> str:
    return f"%llguidance {{}}\nstart: {json.dumps(text, ensure_ascii=False)}"


def subset_grammar(names: list[str], otherwise: str) -> str:
    """Allow a line with some of `names`, in their order, or else with the word `otherwise`."""
    options = [json.dumps(f" {otherwise}", ensure_ascii=False)]
    for at, name in enumerate(names):
        later = (f"{json.dumps(f', {other}', ensure_ascii=False)}?" for other in names[at + 1 :])
        options.append(" ".join([json.dumps(f" {name}", ensure_ascii=False), *later]))
    return f'%llguidance {{}}\nstart: ({" | ".join(options)}) "\\n"'


def _tool(tool: ToolSpec) -> str:
    schema = tool.parameters
    names, lines = [], []
    for name, inner in schema["properties"].items():
        names.append(name if name in schema.get("required", ()) else f"{name}?")
        details = branches(inner, schema)[0]
        default = "" if details.get("default") is None else f"default {dumps(details['default'])}"
        notes = (type_name(inner, schema), details.get("description"), default)
        lines.append(f"  {name}: {', '.join(_one_line(note) for note in notes if note)}")
    heading = f"{alias(tool.name)}({', '.join(names)}) {_one_line(tool.description)}"
    return "\n".join([heading.rstrip(), *lines])


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _lines(message: Message) -> list[str]:
    if isinstance(message, ToolResult):
        match message.value:
            case {"error": {"message": str(problem)}} if message.failed:
                return [f"Result: error: {_one_line(problem)}"]
        return [f"Result: {dumps(message.value, spaced=True)}"]
    if not isinstance(message, AssistantMessage):
        return [f"{'User' if isinstance(message, UserMessage) else 'Note'}: {dumps(message.text)}"]
    actions = [f"{alias(c.tool)} {dumps(c.arguments, spaced=True)}" for c in message.calls]
    lines = [f"{ACTION} {action}" for action in actions or [f"{REPLY} {dumps(message.text)}"]]
    return [*(message.opaque or {}).get("preamble", ()), *lines]


def _shape(schema: Any, root: Json, depth: int = 0) -> Json:
    """Keep only types, choices and fields. The loop checks the keywords that the engine lacks."""
    if depth > _DEEPEST:
        return {}
    shapes = [_branch_shape(branch, root, depth) for branch in branches(schema, root)]
    return shapes[0] if len(shapes) == 1 else {"anyOf": shapes}


def _branch_shape(schema: Json, root: Json, depth: int) -> Json:
    kind = schema.get("type")
    if kind != "array" and (schema.get("enum") or "const" in schema):
        return {"enum": schema.get("enum") or [schema["const"]]}
    shape: Json = {
        key: schema[key] for key in ("type", "minLength", "minItems", "maxItems") if key in schema
    }
    if isinstance(schema.get("items"), dict):
        shape["items"] = _shape(schema["items"], root, depth + 1)
    fields = schema.get("properties")
    if fields or (fields is not None and depth == 0):
        shape["properties"] = {
            name: _shape(inner, root, depth + 1) for name, inner in fields.items()
        }
        shape["required"] = [name for name in schema.get("required", ()) if name in fields]
        shape["additionalProperties"] = False
    return shape
