"""The public client: DeerFlow's jobs as typed calls, over NATS or over any Dendrite."""

from cosmo_deerflow.client.client import Client
from cosmo_deerflow.client.files import ResultFile
from cosmo_deerflow.client.follower import JobProgress, Refetch
from cosmo_deerflow.client.job import InputRequired, Job
from cosmo_deerflow.client.results import JobResult, StopResult
from cosmo_deerflow.client.sync import SyncClient, SyncFile, SyncInputRequired, SyncJob
from cosmo_deerflow.model import events

__all__ = [
    "Client",
    "InputRequired",
    "Job",
    "JobProgress",
    "JobResult",
    "Refetch",
    "ResultFile",
    "StopResult",
    "SyncClient",
    "SyncFile",
    "SyncInputRequired",
    "SyncJob",
    "events",
]
