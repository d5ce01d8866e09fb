"""Every reach into cosmonapse's private names. pyproject.toml holds its version to the one that they fit."""

import asyncio
from collections.abc import Iterable

from cosmonapse import Dendrite, DevSynapse, Synapse
from nats.aio.client import Client


def replace_synapse(dendrite: Dendrite, synapse: Synapse) -> None:
    dendrite._synapse = synapse


def is_task_handler(dendrite: Dendrite, handler: object) -> bool:
    """Whether `handler` runs the Dendrite's Axons, rather than a Pathway or a user's hook."""
    return bool(handler == dendrite._on_task)


def nats_client(synapse: Synapse) -> Client | None:
    """The client of a stock NatsSynapse that is connected."""
    return getattr(synapse, "_nc", None)


def no_group(synapse: Synapse) -> str | None:
    """The `queue_group` of a subscription that must get every signal. A stock NatsSynapse passes None on to nats-py,
    which after a reconnect subscribes again in a queue group called "None"."""
    return "" if nats_client(synapse) else None


def is_connected(synapse: DevSynapse) -> bool:
    return synapse._connected


async def stop_producer(synapse: Synapse) -> None:
    """Stops the producer of a KafkaSynapse that failed to connect. `close` skips it, and it then logs an error."""
    if producer := getattr(synapse, "_producer", None):
        await producer.stop()


async def make_topics(synapse: Synapse, topics: Iterable[str]) -> None:
    """Makes a KafkaSynapse's topics ahead of use, since a subscription to a pattern finds a new one minutes late."""
    if producer := getattr(synapse, "_producer", None):
        await asyncio.gather(*map(producer.partitions_for, topics), return_exceptions=True)


def keep_answers_as_text(neuron_class: type) -> None:
    """Keeps a stock Axon from taking an answer that quotes a tool call for that call.

    The Axon does so if the name of the Neuron's class, or its `model`, suggests a language model. `mcp` in the name
    stops every such guess.
    """
    neuron_class.__name__ += "_like_mcp"
