"""The prompt: worked examples on unrelated tools, then this run as the same plain transcript.

It is a fraction of the length of a chat template's tool listing, and works with any GGUF.
What users and tools wrote is quoted as JSON, so it cannot pass for a line of the transcript.
"""

from functools import cache
from importlib.resources import files

from tellwhy.core.jsontext import dumps, encodable
from tellwhy.core.messages import AssistantMessage, Message, ToolResult, UserMessage
from tellwhy.core.model import Request, ToolSpec
from tellwhy.core.schema import branches, type_name

REPLY, ASK, NO_TOOL = "reply", "ask", "none"
GOAL, LACKING, ACTION = "Final tool:", "Not given:", "Action:"
NOTHING = "nothing"
LONGEST_LINE = 512  # tokens


@cache
def primer() -> str:
    return files(__package__).joinpath("primer.txt").read_text("utf-8")


def opening(request: Request) -> str:
    """Everything that is the same in all of an agent's runs."""
    lines = ["# Conversation"]
    if request.instructions.strip():
        lines.append(f"Instructions: {request.instructions.strip()}")
    if request.output:
        lines.append(f"Reply with: {type_name(request.output, request.output)}")
    lines += ["Tools:" if request.tools else "Tools: none", *map(_tool, request.tools)]
    return primer() + encodable("\n".join(lines)) + "\n"


def transcript(request: Request) -> str:
    lines = (line for message in request.messages for line in _lines(message))
    return opening(request) + encodable("".join(f"{line}\n" for line in lines))


def alias(tool: str) -> str:
    """A tool's name in the transcript, where three words have a meaning of their own."""
    return f"{tool}_tool" if tool in (REPLY, ASK, NO_TOOL) else tool


def _tool(tool: ToolSpec) -> str:
    schema = tool.parameters
    names, lines = [], []
    for name, inner in schema["properties"].items():
        names.append(name if name in schema.get("required", ()) else f"{name}?")
        details = branches(inner, schema)[0]
        default = details.get("default") is not None and f"default {dumps(details['default'])}"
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
