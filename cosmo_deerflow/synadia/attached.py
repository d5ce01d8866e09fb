"""A Synadia agent for cosmonapse programs: the relay, wired to the settings."""

from pathlib import Path
from typing import Any

from nats.aio.client import Client

from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.settings.loading import load_settings, take_settings
from cosmo_deerflow.synadia.relay import Relay
from cosmo_deerflow.synapse.axon import StreamingAxon, keep_answers_as_text
from cosmo_deerflow.synapse.sizes import stated_limit


class SynadiaNeuron(Relay):
    """The Synadia agent at `address` (`AGENT.OWNER.NAME`), as the `neuron_fn` of a stock Axon.

    Uses `nc`, or connects as the settings say. `max_signal_bytes` is as for DeerFlowNeuron.
    """

    def __init__(
        self,
        address: str,
        *,
        nc: Client | None = None,
        max_signal_bytes: int | None = None,
        config_file: str | Path | None = None,
        **settings: Any,
    ) -> None:
        loaded = load_settings(settings, config_file)
        self._link = NatsConnection(loaded)

        async def connection() -> Client:
            return nc or await self._link.connect()

        super().__init__(address, connection, loaded, stated_limit(max_signal_bytes))

    async def aclose(self) -> None:
        """Afterwards it can serve again, as when its Dendrite is started a second time."""
        await super().aclose()
        await self._link.aclose()
        self._slots.reopen()
        self._work.reopen()


keep_answers_as_text(SynadiaNeuron)


class SynadiaAxon(StreamingAxon):
    """A SynadiaNeuron with progress signals and concurrent TASKs. Keywords are as for DeerFlowAxon."""

    def __init__(
        self,
        address: str,
        *,
        neuron_id: str,
        nc: Client | None = None,
        config_file: str | Path | None = None,
        **keywords: Any,
    ) -> None:
        self.neuron = SynadiaNeuron(address, nc=nc, config_file=config_file, **take_settings(keywords))
        super().__init__(neuron_id=neuron_id, neuron=self.neuron, **keywords)
