"""An agent runtime that records every action and can tell why it was taken."""

from importlib import import_module
from typing import TYPE_CHECKING

from tellwhy.errors import RunHeld, RunNotDone, TellwhyError, ToolError

if TYPE_CHECKING:
    from tellwhy.agent import Agent
    from tellwhy.events.explanation import Finding
    from tellwhy.events.pending import Approval
    from tellwhy.journal import Journal
    from tellwhy.memory.memory import Memory
    from tellwhy.run import Event, Run
    from tellwhy.tools.mcp import MCP
    from tellwhy.tools.tool import Tool, tool
    from tellwhy.workflow.workflow import Workflow

__all__ = [
    "MCP",
    "Agent",
    "Approval",
    "Event",
    "Finding",
    "Journal",
    "Memory",
    "Run",
    "RunHeld",
    "RunNotDone",
    "TellwhyError",
    "Tool",
    "ToolError",
    "Workflow",
    "tool",
]

# Imported on first use, so that the commands that only read the journal start quickly.
_HOMES = {
    "Agent": "agent",
    "Approval": "events.pending",
    "Event": "run",
    "Finding": "events.explanation",
    "Journal": "journal",
    "MCP": "tools.mcp",
    "Memory": "memory.memory",
    "Run": "run",
    "Tool": "tools.tool",
    "Workflow": "workflow.workflow",
    "tool": "tools.tool",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tellwhy' has no attribute {name!r}")
        return getattr(import_module(f"tellwhy.{_HOMES[name]}"), name)
