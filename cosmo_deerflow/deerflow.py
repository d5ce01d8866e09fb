"""DeerFlow for cosmonapse programs: the Neuron's parts, wired to the settings."""

from pathlib import Path
from typing import Any, Self

from cosmonapse import Dendrite

from cosmo_deerflow import __version__
from cosmo_deerflow.bus.connection import NatsConnection
from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.runs.engine import Engine
from cosmo_deerflow.runs.researcher import Researcher
from cosmo_deerflow.settings.loading import load_settings, take_settings
from cosmo_deerflow.synapse.axon import StreamingAxon, keep_answers_as_text
from cosmo_deerflow.synapse.sizes import stated_limit

CAPABILITIES = ("research", "deerflow")


def namespace_scope(namespace: str, neuron_id: str) -> str:
    return f"cosmonapse.{namespace}.{neuron_id}"


def axon_defaults() -> dict[str, Any]:
    """How DeerFlow appears in a registry. Replicas must agree, or a routed TASK runs on each."""
    return {"capabilities": list(CAPABILITIES), "version": __version__}


class DeerFlowNeuron(Researcher):
    """DeerFlow as the `neuron_fn` of a stock Axon, or to call directly.

    `settings` beat the environment and the config file. Neurons with the same `scope` share their
    conversations. A stock Axon does not show its Synapse, so replies are kept within what the dev
    Synapse carries unless `max_signal_bytes` says more.
    """

    def __init__(
        self,
        *,
        scope: str = "deerflow",
        max_signal_bytes: int | None = None,
        config_file: str | Path | None = None,
        **settings: Any,
    ) -> None:
        loaded = load_settings(settings, config_file)
        self._link = NatsConnection(loaded)  # connects only if a prompt names an object
        engine = Engine(loaded, Bucket(loaded.object_store, self._link.connect) if loaded.object_store else None)
        super().__init__(engine, f"neuron.{scope}", size=stated_limit(max_signal_bytes))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Afterwards it can serve again, as when its Dendrite is started a second time."""
        await super().aclose()
        await self._link.aclose()
        self.engine.runs.reopen()
        self.engine.work.reopen()


keep_answers_as_text(DeerFlowNeuron)


class DeerFlowAxon(StreamingAxon):
    """DeerFlow on any Dendrite, with progress signals, concurrent TASKs and replicas.

    Keywords that are settings go to the Neuron, and the rest, such as `glia`, to the Axon.
    """

    def __init__(self, *, neuron_id: str = "deerflow", config_file: str | Path | None = None, **keywords: Any) -> None:
        settings = take_settings(keywords)
        self.neuron = DeerFlowNeuron(config_file=config_file, neuron_id=neuron_id, **settings)
        super().__init__(neuron_id=neuron_id, neuron=self.neuron, **axon_defaults() | keywords)
        self.on_connect(lambda _: self.neuron.start())

    def attach_to(self, dendrite: Dendrite) -> None:
        super().attach_to(dendrite)
        self.neuron.conversations.scope = namespace_scope(dendrite.namespace, self.neuron_id)
