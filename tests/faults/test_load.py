"""Many prompts at once, and many in a row. TEST_PROMPTS sets the length of the soak and chaos runs."""

import asyncio
import os
import random
import re
from collections import Counter

import psutil
import pytest

from cosmo_deerflow.host.host import Host
from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import calling, until, words
from tests.harness.gateways import LOGIN, GatewayAt
from tests.harness.processes import NatsServer, StandInProcess
from tests.harness.proxy import STREAMS, Fault, Proxy, http

PROMPTS = int(os.environ.get("TEST_PROMPTS", 0))
MIB = 1 << 20
MIX = ["@tokens 20", "@ask", "@artifact", "@fail 401", "/detach hi", "/result nope"]


async def in_flight(count, at_once, one):
    slots = asyncio.Semaphore(at_once)

    async def limited(number):
        async with slots:
            return await one(number)

    return await asyncio.gather(*map(limited, range(count)))


@pytest.mark.slow
async def test_one_host_holds_1000_runs_and_every_answer_is_exact(start_host, nats_server):
    with StandInProcess() as standin:
        host = psutil.Process((await start_host(standin, "--max-runs", 1000, "--max-queue", 0)).process.pid)
        async with calling(nats_server.url) as caller:
            begun = [caller.begin(f"@tokens {5 + number % 3} 5") for number in range(1000)]
            await until(lambda: all(heard.text for heard, _ in begun))
            assert host.num_fds() > 1000 and (await caller.ask("one more")).code == 429
            assert (await caller.ask("/models")).error is None
            assert [(await task).answer for _, task in begun] == [words(5 + number % 3) for number in range(1000)]


async def test_past_the_queue_callers_get_429_and_the_rest_are_served_in_order(standin, embed_host):
    async with (await embed_host(standin, max_runs=2, max_queue=3)).caller() as caller:
        await caller.ask("warm")
        heard = await asyncio.gather(*(caller.ask(f"{number} @tokens 10 0.05") for number in range(8)))
    assert [each.code for each in heard] == [None] * 5 + [429] * 3
    assert ["queued" in each.statuses for each in heard[:5]] == [False] * 2 + [True] * 3


@pytest.mark.slow
async def test_a_caller_who_reads_nothing_holds_up_nobody(start_host, nats_server):
    with StandInProcess("--buffer-events", 100_000) as standin:
        host = await start_host(standin)
        async with calling(nats_server.url) as caller:
            _, deaf = await asyncio.open_connection("127.0.0.1", nats_server.port)
            deaf.transport.pause_reading()
            prompt = f"PUB {caller.agent.prompt_subject} deaf 13\r\n@tokens 20000\r\n"
            deaf.write(("CONNECT {}\r\nSUB deaf 1\r\n" + prompt * 10).encode())
            assert (await caller.ask("@tokens 5")).answer == words(5)
            await until(lambda: host.log.count("outcome=answer") == 11, 90)
            assert psutil.Process(host.process.pid).memory_info().rss < 150 * MIB
            deaf.close()


async def test_an_answer_larger_than_a_message_is_split(standin, embed_host):
    with NatsServer(config="max_payload: 4096") as server:
        host = await embed_host(standin, nats_url=server.url)
        async with host.caller() as caller:
            assert (await caller.ask("@tokens 5000", stream=False)).answer == words(5000)
            assert "too large to send" in (await caller.ask("@artifact 8")).answer
        await host.stop()


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_memory_and_sockets_are_flat_abandoned_questions_included(start_host, nats_server):
    with StandInProcess() as standin:
        host = psutil.Process((await start_host(standin, "--query-timeout-s", 0.05)).process.pid)
        idle_fds = host.num_fds()
        async with calling(nats_server.url) as caller:

            async def batch(count):
                codes = await in_flight(count, 50, lambda number: code_of(MIX[number % len(MIX)]))
                assert codes == [[None, 500, None, 500, None, 404][number % len(MIX)] for number in range(count)]
                await until(lambda: host.num_fds() <= idle_fds + 1)  # the pool lets idle connections go
                return host.memory_info().rss

            async def code_of(prompt):
                return (await caller.ask(prompt)).code

            warm = await batch(3000)  # memory rises by some MiB in one step before then
            grown = await batch(PROMPTS or 1800) - warm
    print(f"grew {grown / MIB:.1f} MiB from {warm / MIB:.1f} MiB")
    assert grown < 5 * MIB


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_no_task_outlives_its_prompt(nats_server):
    with StandInProcess() as standin:
        given = {"owner": "me", "nats_url": nats_server.url, "deerflow_url": standin.url, "query_timeout_s": 0.05}
        async with Host.serve(**given), calling(nats_server.url) as caller:
            await caller.ask("warm")
            idle = len(asyncio.all_tasks())
            heard = await in_flight(PROMPTS or 300, 50, lambda number: caller.ask(MIX[number % len(MIX)]))
            assert {each.code for each in heard} == {None, 404, 500}
            await until(lambda: len(asyncio.all_tasks()) <= idle)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["2.0", "2.1"])
async def test_under_seeded_chaos_each_prompt_ends_exact_or_in_an_error_and_runs_once(start_host, nats_server, version):
    chance, count = random.Random(version), PROMPTS or 150
    sizes = [chance.choice([3, 40, 40, 600]) for _ in range(count)]
    flags = ["--deerflow-timeout-s", 2, "--drain-s", 0.5]

    def choose(request):
        is_stream = re.match(STREAMS, request)
        if not re.match(rb"(GET|POST|PATCH) /", request) or chance.random() > (0.25 if is_stream else 0.04):
            return None
        at = chance.randrange(30_000) if is_stream else 0
        faults = [Fault(after=at), Fault(after=at), Fault(after=at, stall=True), Fault(forward=False)]
        return chance.choice([*faults, Fault(forward=False, reply=http(502)), Fault(reply=http(504))])

    async with StandInGateway(version=version, login=LOGIN) as standin, Proxy(standin.url) as proxy:
        gateway = GatewayAt(proxy.url, LOGIN)
        hosts = list(await asyncio.gather(start_host(gateway, *flags), start_host(gateway, *flags)))
        proxy.choose = choose

        async def redeploy():
            hosts.append(await start_host(gateway, *flags))
            hosts[-3].terminate()

        async def restart_nats():
            nats_server.stop()
            await asyncio.to_thread(nats_server.start)

        async def cancel_one():
            for run in [run for run in standin.runs if run.status == "running"][:1]:
                path = f"/api/threads/{run.thread_id}/runs/{run.run_id}/cancel"
                await asyncio.to_thread(GatewayAt(standin.url, LOGIN).call, "POST", path)

        async def upset():
            while True:
                for act in chance.sample([redeploy, restart_nats, cancel_one, proxy.cut_all], 4):
                    await asyncio.sleep(2)
                    standin.expire_logins()
                    await act()

        async def one(number):
            await asyncio.sleep(chance.random())
            text = f"#{number} @tokens {sizes[number]}" + (" 0.02" if sizes[number] == 40 else "")
            heard, listening = caller.begin(text)
            # NATS can lose a request, or an ending, and then the caller's own timeout is the error.
            done, _ = await asyncio.wait([listening], timeout=25)
            listening.cancel()
            return "timeout" if not done else "error" if heard.error else heard.answer == words(sizes[number])

        async with calling(nats_server.url) as caller:
            upsetting = asyncio.create_task(upset())
            outcomes = Counter(await in_flight(count, 25, one))
            assert not upsetting.done()
            upsetting.cancel()
        starts = Counter(run.prompt.split()[0] for run in standin.runs)
    print(outcomes, f"faults: {proxy.faults}")
    assert outcomes[False] == 0 and outcomes[True] > count / 2 and set(starts.values()) == {1}
    assert not any("Traceback" in host.log for host in hosts)
