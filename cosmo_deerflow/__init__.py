"""DeerFlow as a cosmonapse Neuron and as a Synadia agent, and a bridge between the two ecosystems."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["BridgeError", "DeerFlowAxon", "DeerFlowNeuron", "SynadiaAxon", "SynadiaDendrite", "SynadiaNeuron"]

if TYPE_CHECKING:
    from cosmo_deerflow.deerflow import DeerFlowAxon, DeerFlowNeuron
    from cosmo_deerflow.errors import BridgeError
    from cosmo_deerflow.synadia.attached import SynadiaAxon, SynadiaNeuron
    from cosmo_deerflow.synadia.dendrite import SynadiaDendrite

_HOMES = {
    "BridgeError": "errors",
    "DeerFlowAxon": "deerflow",
    "DeerFlowNeuron": "deerflow",
    "SynadiaAxon": "synadia.attached",
    "SynadiaDendrite": "synadia.dendrite",
    "SynadiaNeuron": "synadia.attached",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> object:
        """Imports on first use, so that a program pays only for the side that it needs."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
