"""An agent runtime that records every action and can tell why it was taken."""

from typing import TYPE_CHECKING

from tellwhy.agent import Agent
from tellwhy.errors import RunHeld, RunNotDone, TellwhyError, ToolError
from tellwhy.events.pending import Approval
from tellwhy.external.gate import Gate
from tellwhy.findings.finding import Finding
from tellwhy.journal import Journal
from tellwhy.run import Event, Run
from tellwhy.tools.context import Context
from tellwhy.tools.file import File
from tellwhy.tools.mcp import MCP
from tellwhy.tools.tool import Tool, tool
from tellwhy.workflow.workflow import Workflow

__all__ = [
    "MCP",
    "Agent",
    "Approval",
    "Context",
    "Event",
    "File",
    "Finding",
    "Gate",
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

if TYPE_CHECKING:
    from tellwhy.memory.memory import Memory
else:

    def __getattr__(name: str) -> object:
        """Import `Memory` on first use, since it loads numpy."""
        if name != "Memory":
            raise AttributeError(f"module 'tellwhy' has no attribute {name!r}")
        from tellwhy.memory.memory import Memory

        return Memory
