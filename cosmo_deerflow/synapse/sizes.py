"""How large a signal may be on each Synapse. One that is larger is lost, or kills the connection."""

import json
import sys
from dataclasses import dataclass

from cosmonapse import DevSynapse, MemorySynapse, Signal, Synapse
from pydantic_core import to_json

from cosmo_deerflow.synapse import privates
from cosmo_deerflow.synapse.concurrent import ConcurrentSynapse
from cosmo_deerflow.synapse.local import LocalSynapse
from cosmo_deerflow.synapse.nats import NatsBus

ENVELOPE_BYTES = 1024
WRAPPING_BYTES = 256  # the part of those that is for what an Axon puts around its Neuron's reply
WORST_BYTES_PER_CHAR = 14  # an emoji, escaped twice by the dev Synapse


@dataclass(frozen=True, slots=True)
class SizeLimit:
    """The most bytes that a signal may have. `escaped` says that the Synapse wraps it in a JSON string."""

    limit: int | None
    escaped: bool = False

    def room(self, payload: object) -> int:
        """The bytes left in a signal that holds `payload`; negative if it does not fit."""
        if self.limit is None:
            return sys.maxsize
        encoded = to_json(payload, fallback=repr)
        return self.limit - ENVELOPE_BYTES - len(json.dumps(encoded.decode()) if self.escaped else encoded)

    def room_in(self, reply: Signal) -> int:
        """The `room` beside a reply's payload and meta. A file's base64 needs no escapes, so it is only counted."""
        match reply.payload:
            case {"output": {"meta": {"artifacts": [{"content": str(content), **file}], **meta}, **output}, **rest}:
                emptied = rest | {"output": output | {"meta": meta | {"artifacts": [file | {"content": ""}]}}}
                return self.room([emptied, reply.meta]) - len(content)
        return self.room([reply.payload, reply.meta])

    @property
    def text_chars(self) -> int:
        """A length of text that always fits."""
        return max(self.room("") // WORST_BYTES_PER_CHAR, 1)


UNLIMITED = SizeLimit(None)
# The dev Synapse reads lines of up to 64 KiB, holding the signal as an ASCII JSON string.
DEV = SizeLimit(60_000, escaped=True)


def stated_limit(max_signal_bytes: int | None) -> SizeLimit:
    """The limit for a Neuron on a stock Axon, which cannot see its Synapse and by default assumes the smallest."""
    return SizeLimit(max_signal_bytes) if max_signal_bytes else DEV


def unwrapped(synapse: Synapse) -> Synapse:
    return synapse.inner if isinstance(synapse, ConcurrentSynapse) else synapse


def is_in_process(synapse: Synapse) -> bool:
    return isinstance(unwrapped(synapse), LocalSynapse | MemorySynapse)


def is_ordered(synapse: Synapse) -> bool:
    """Whether it is known to take a subscription before whatever is published next, as on one connection."""
    return isinstance(inner := unwrapped(synapse), DevSynapse | NatsBus) or privates.nats_client(inner) is not None


def limit_of(synapse: Synapse) -> SizeLimit:
    if is_in_process(synapse := unwrapped(synapse)):
        return UNLIMITED
    if isinstance(synapse, DevSynapse):
        return DEV
    nc = synapse.link.nc if isinstance(synapse, NatsBus) else privates.nats_client(synapse)
    return SizeLimit(nc.max_payload if nc else 1_000_000)  # Kafka's default is just under 1 MiB
