"""After a reconnect, nats-py puts a stock NatsSynapse's plain subscriptions into one queue group."""

import asyncio
from contextlib import AsyncExitStack

from cosmonapse import Dendrite
from cosmonapse.synapse.nats import NatsSynapse

from cosmo_deerflow import Client, DeerFlowAxon
from cosmo_deerflow.synapse.privates import nats_client
from tests.harness.callers import until, words


async def test_clients_and_axons_on_stock_synapses_hear_every_signal_after_nats_restarts(standin, nats_server):
    async with AsyncExitStack() as stack:
        enter, synapses, clients = stack.enter_async_context, [], []
        for number in range(4):
            synapses.append(synapse := NatsSynapse(url=nats_server.url, connect_options={"reconnect_time_wait": 0.05}))
            await synapse.connect()
            stack.push_async_callback(synapse.close)
            dendrite = Dendrite(synapse=synapse, heartbeat_s=0)
            if number < 2:
                dendrite.attach_axon(DeerFlowAxon(deerflow_url=standin.url, drain_s=0))
            await enter(dendrite)
            clients += [await enter(Client.on(dendrite))] if number >= 2 else []
        nats_server.stop()
        await asyncio.to_thread(nats_server.start)
        await until(lambda: all(nats_client(synapse).stats["reconnects"] for synapse in synapses))
        await asyncio.gather(*(nats_client(synapse).flush() for synapse in synapses))

        async with asyncio.timeout(10):
            results = await asyncio.gather(*(client.run("@tokens 2") for client in clients * 8))
        assert [result.text for result in results] == [words(2)] * 16
        paths = [await dendrite.dispatch(neuron="deerflow", input={"prompt": "@sleep 60"}) for _ in range(8)]
        await until(lambda: len(standin.runs) == 24)
        for path in paths:
            await dendrite.stop_trace(path.trace_id)
        await until(lambda: [run.status for run in standin.runs[16:]] == ["interrupted"] * 8, 10)
