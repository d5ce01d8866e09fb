"""A scripted stand-in for DeerFlow's HTTP Gateway, for demos, tests and benchmarks."""

from .gateway import StandInGateway
from .store import Run, Thread, Version

__all__ = ["Run", "StandInGateway", "Thread", "Version"]
