"""DeerFlow as a cosmonapse Neuron and as a Synadia agent, and a bridge between the two ecosystems."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = [
    "BridgeError",
    "Client",
    "DeerFlowAxon",
    "DeerFlowNeuron",
    "ErrorCode",
    "Evidence",
    "Host",
    "InputRequired",
    "Job",
    "JobInfo",
    "JobProgress",
    "JobResult",
    "JobStatus",
    "Mode",
    "Question",
    "Refetch",
    "ResultFile",
    "Source",
    "StopResult",
    "SynadiaAxon",
    "SynadiaDendrite",
    "SynadiaNeuron",
    "SyncClient",
    "SyncFile",
    "SyncInputRequired",
    "SyncJob",
    "Usage",
    "events",
]

if TYPE_CHECKING:
    from cosmo_deerflow.client import (
        Client,
        InputRequired,
        Job,
        JobProgress,
        JobResult,
        Refetch,
        ResultFile,
        StopResult,
        SyncClient,
        SyncFile,
        SyncInputRequired,
        SyncJob,
        events,
    )
    from cosmo_deerflow.deerflow import DeerFlowAxon, DeerFlowNeuron
    from cosmo_deerflow.errors import BridgeError, ErrorCode
    from cosmo_deerflow.host.host import Host
    from cosmo_deerflow.model.questions import Question
    from cosmo_deerflow.model.requests import Mode
    from cosmo_deerflow.model.results import Evidence, JobInfo, JobStatus, Source
    from cosmo_deerflow.synadia.attached import SynadiaAxon, SynadiaNeuron
    from cosmo_deerflow.synadia.dendrite import SynadiaDendrite
    from cosmo_deerflow.usage import Usage

_HOMES = {
    "Client": "client",
    "InputRequired": "client",
    "Job": "client",
    "JobProgress": "client",
    "JobResult": "client",
    "Refetch": "client",
    "ResultFile": "client",
    "StopResult": "client",
    "SyncClient": "client",
    "SyncFile": "client",
    "SyncInputRequired": "client",
    "SyncJob": "client",
    "events": "client",
    "JobStatus": "model.results",
    "ErrorCode": "errors",
    "Host": "host.host",
    "Evidence": "model.results",
    "JobInfo": "model.results",
    "Source": "model.results",
    "Mode": "model.requests",
    "Question": "model.questions",
    "Usage": "usage",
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
