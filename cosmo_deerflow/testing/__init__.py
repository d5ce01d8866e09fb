"""A scripted stand-in for DeerFlow's HTTP Gateway, for demos, tests and benchmarks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .gateway import StandInGateway
    from .records import Run, Thread, Version
    from .replies import Failure
    from .script import Answer, Question, Script, Step, ToolCall, ToolResult, Turn

__all__ = [
    "Answer",
    "Failure",
    "Question",
    "Run",
    "Script",
    "StandInGateway",
    "Step",
    "Thread",
    "ToolCall",
    "ToolResult",
    "Turn",
    "Version",
]
_HOMES = {"StandInGateway": "gateway", "Run": "records", "Thread": "records", "Version": "records"}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> object:
        """Imports on first use: pytest loads this package for the plugin, and aiohttp would slow every start."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'script')}"), name)
