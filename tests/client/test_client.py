"""`Client` gives the same results and errors over NATS and over a Dendrite."""

import asyncio
import json
import os
import secrets
from contextlib import aclosing

import nats
import pytest
from cosmonapse import Axon, Dendrite, MemorySynapse, connect_synapse
from pydantic import BaseModel, field_validator

from cosmo_deerflow import BridgeError, Client, DeerFlowAxon, DeerFlowNeuron, InputRequired, Source, events
from cosmo_deerflow.testing import Answer, Question
from tests.client.conftest import on_gateways, play
from tests.harness.callers import dispatch, output_of, until, unwrapped, words

REPORT = b"# Report\n" + b"0123456789abcde\n" * 64


class Company(BaseModel):
    name: str
    staff: int

    @field_validator("name")
    @classmethod
    def _is_no_placeholder(cls, name):
        assert name != "TBD"
        return name


async def failure(awaitable):
    with pytest.raises(BridgeError) as caught:
        await awaitable
    return caught.value


@on_gateways
async def test_a_run_gives_its_text_files_and_cost_and_its_conversation_goes_on(serve, gateway, tmp_path):
    client = await serve(gateway)
    first = await client.run("@artifact 1")
    assert (first.text, first.data, first.sources, list(first.files)) == ("Report ready.", None, (), ["report.md"])
    assert first.usage.total_tokens >= first.usage.input_tokens >= 300
    assert await first.files["report.md"].read() == REPORT
    saved = [await first.files["report.md"].save(tmp_path / "new") for _ in range(2)]
    assert [(path.name, path.read_bytes()) for path in saved] == [("report.md", REPORT)] * 2
    second = await client.run("@read a.txt", conversation=first.conversation, files=[("a.txt", b"it is 42")])
    assert "it is 42" in second.text and second.conversation == first.conversation
    assert (await client.job(first.handle).result()).text == first.text


@on_gateways
async def test_a_prompt_is_never_read_as_a_command(serve, gateway):
    client = await serve(gateway)
    assert unwrapped((await client.run('{"prompt": "/help"}')).text) == 'echo: {"prompt": "/help"}'
    assert "`/stop` is not installed" in (await failure(client.run("/stop h1_x"))).message  # DeerFlow saw it


@on_gateways
async def test_a_question_goes_to_a_plain_or_async_callback_or_is_raised_and_answered_later(serve, gateway):
    async def fill(question):
        return {"city": question.fields[0].label, "days": 3}

    client = await serve(gateway)
    chosen = await client.run("@options", on_question=lambda question: question.options[1])
    assert unwrapped(chosen.text) == "echo: SQLite" and chosen.usage.input_tokens >= 200
    assert "city: City\ndays: 3" in (await client.run("@form", on_question=fill)).text
    asking = await failure(client.run("@options"))
    assert isinstance(asking, InputRequired) and (asking.code, asking.question.question) == (
        "INPUT_REQUIRED",
        "Which database?",
    )
    assert unwrapped((await client.job(asking.handle).answer(1)).text) == "echo: PostgreSQL"
    assert (await failure(asking.answer(2))).code == "ALREADY_ANSWERED"


@on_gateways
async def test_a_started_job_streams_its_events_and_another_is_stopped(serve, gateway):
    client = await serve(gateway)
    job = await client.start("@tokens 5 0.05")
    heard = [event async for event in job.events()]
    assert heard[0] == events.RunStarted(job.handle, job.conversation, job.id)
    assert "".join(event.delta for event in heard if isinstance(event, events.Text)) == words(5)
    assert (await job.result()).text == words(5) and not await job.stop()
    long = await client.start("@tokens 600 0.1")
    assert await long.is_under_way() and await client.job(long.handle).stop()
    stopped = await failure(long.result())
    assert (stopped.code, stopped.recoverable, stopped.handle) == ("RUN_CANCELLED", False, long.handle)


@on_gateways
async def test_a_key_starts_one_job_whoever_asks_and_however(serve, gateway):
    client, key = await serve(gateway), f"q3/{secrets.token_hex(4)}"
    job, result = await asyncio.gather(client.start("@tokens 3", key=key), client.run("@tokens 3", key=key))
    assert (job.handle, result.text) == (result.handle, words(3))
    assert (await client.job(key=key).result()).handle == job.handle
    assert (await failure(client.run("another", key=key))).code == "KEY_CONFLICT"
    assert (await failure(client.job(key=f"{key}?").result())).code == "NOT_FOUND"
    assert (await failure(client.run("@options", key=f"{key}/2"))).code == "INPUT_REQUIRED"
    assert unwrapped((await client.job(key=f"{key}/2").answer("DuckDB")).text) == "echo: DuckDB"


@on_gateways
async def test_a_cut_answer_is_an_error_whose_text_and_cost_can_be_had(serve, gateway):
    client = await serve(gateway)
    cut = await failure(client.run(play({"text": "The causes are", "finish": "length"})))
    assert (cut.code, cut.usage.input_tokens >= 100) == ("INCOMPLETE", True)
    assert (await client.job(cut.handle).partial()).text == "The causes are"
    spent = await failure(client.run("@loop 12", token_budget=150))
    assert spent.code == "BUDGET_EXCEEDED" and spent.handle and spent.usage.total_tokens > 150


@on_gateways
async def test_output_is_checked_and_typed_and_citations_are_sources(serve, gateway):
    client = await serve(gateway)
    acme = play({"text": 'Here:\n```json\n{"name": "Acme", "staff": 7}\n```'})
    result = await client.run(acme, output=Company)
    assert result.data == Company(name="Acme", staff=7) and result.text.startswith("Here:")
    assert (await client.job(result.handle).result()).data == {"name": "Acme", "staff": 7}
    assert (await client.run(play({"text": "[1, 2]"}), output_schema={"type": "array"})).data == [1, 2]
    refused = await failure(client.run(acme.replace("Acme", "TBD"), output=Company))
    assert refused.code == "BAD_OUTPUT" and refused.handle
    assert (await client.run("@cite")).sources == (Source("NATS Docs", "https://example.com/nats", seen=False),)


async def test_busy_names_the_job_in_the_way_and_it_is_never_taken_for_ours(serve, standin):
    client = await serve(standin)
    first = await client.start("@tokens 600 0.1")
    second = client.prepare("hi", conversation=first.conversation)
    busy = await failure(second.result())
    assert (busy.code, busy.recoverable, busy.handle, second.handle) == ("BUSY", True, first.handle, "")
    assert await first.is_under_way()


async def test_cancelling_a_run_stops_its_job_unless_it_has_a_key(serve, standin):
    client = await serve(standin)
    for key in (None, "kept"):
        heard = []
        running = asyncio.create_task(client.run("@tokens 600 0.1", key=key, on_event=heard.append))
        await until(lambda heard=heard: heard)
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled() and await client.job(heard[0].handle).is_under_way() == (key is not None)


async def test_a_keyed_job_survives_a_caller_that_is_cancelled_at_any_moment(serve, standin):
    client = await serve(standin)
    await client.run("warm up")
    for key, delay_s in enumerate((0.001, 0.003, 0.006, 0.012, 0.025)):
        starting = asyncio.create_task((client.start if key % 2 else client.run)("@tokens 2 0.05", key=str(key)))
        await asyncio.sleep(delay_s)
        starting.cancel()
        await asyncio.wait([starting])
        assert (await client.run("@tokens 2 0.05", key=str(key))).text == words(2)
    assert len(standin.runs) == 6


async def test_a_prompt_that_is_cancelled_while_it_waits_never_runs(serve, standin):
    client, heard = await serve(standin, max_runs=1), []
    blocker = await client.start("@tokens 600 0.1")
    waiting = asyncio.create_task(client.run("never", on_event=heard.append))
    await until(lambda: events.Queued() in heard)
    waiting.cancel()
    await asyncio.wait([waiting])
    await blocker.stop()
    await client.run("later")
    assert len(standin.runs) == 2


async def test_files_above_the_message_limit_travel_whole_both_ways(serve, standin, tmp_path):
    client, data = await serve(standin, object_store=f"b{secrets.token_hex(4)}"), os.urandom(2 << 20)
    (tmp_path / "big.bin").write_bytes(data)
    for _ in range(2):
        result = await client.run("@artifact 2000", files=[tmp_path / "big.bin"], key="big")
    [thread] = (thread for thread in standin.threads.values() if thread.uploads)
    assert thread.uploads["big.bin"] == data and len(standin.runs) == 1
    assert await result.files["report.md"].read() == REPORT + REPORT[9:] * 1999


async def test_without_a_bucket_a_large_file_is_refused_with_the_way_round(serve, standin):
    error = await failure((await serve(standin)).run("hi", files=[("big", bytes(900_000))]))
    assert (error.code, standin.runs) == ("BAD_INPUT", []) and "object_store" in error.message


async def test_the_answer_arrives_once_although_its_host_goes_away(serve, embed_host, standin):
    client, heard = await serve(standin), []
    running = asyncio.create_task(client.run("@tokens 40 0.05", on_event=heard.append))
    await until(lambda: any(isinstance(event, events.Text) for event in heard))
    await embed_host(standin, namespace=serve.host.namespace)
    await serve.host.stop()
    assert ((await running).text, len(standin.runs)) == (words(40), 1)
    assert "Refetch" in [type(event).__name__ for event in heard]


@pytest.mark.parametrize("has_queue", [False, True])
async def test_many_jobs_come_in_the_order_in_which_they_end(serve, standin, has_queue, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.client.pacer.MAX_FOLLOWED", 2)
    monkeypatch.setattr("cosmo_deerflow.client.pacer.SLICE_S", 0.1)
    client = await serve(standin, job_queue=f"Q{secrets.token_hex(4)}" if has_queue else None)
    first, second, third = [await client.start("@tokens 600 0.1") for _ in range(3)]
    answered = await client.start("@options", on_question=lambda _: 2)
    async with aclosing(client.as_completed([first, second, third, answered])) as ended:
        assert await anext(ended) is answered and unwrapped((await answered.result()).text) == "echo: SQLite"
        for job in (third, first, second):
            await job.stop()
            assert await anext(ended) is job and (await failure(job.result())).code == "RUN_CANCELLED"
        assert await anext(ended, None) is None


async def test_a_dendrite_lists_its_jobs_and_an_unsigned_caller_is_told_why_not(serve, standin, wire):
    client = await serve(standin)
    results = [await client.run("hi", key=key) for key in ("a", "b")]
    assert "deep-research" in await client.skills()
    if wire == "nats":
        assert (await failure(client.jobs())).code == "FORBIDDEN"
    else:
        [job] = await client.jobs(offset=1, limit=1)
        assert (job.key, job.handle, job.state, job.id) == ("a", results[0].handle, "completed", results[0].job_id)


async def test_on_the_dev_synapse_an_answer_and_a_file_larger_than_a_signal_are_whole(standin, dev_synapse):
    synapse = await connect_synapse(dev_synapse)
    dendrite = Dendrite(synapse=synapse)
    dendrite.attach_axon(DeerFlowAxon(neuron_id="df", deerflow_url=standin.url, drain_s=0))
    async with dendrite:
        client = Client.on(dendrite, neuron="df")  # with no `async with`
        assert await (await client.run("@artifact 70")).files["report.md"].read() == REPORT + REPORT[9:] * 69
        assert (await client.run("@tokens 12000")).text == words(12000)
        listed = list(range(12_000))
        standin.script = lambda turn: json.dumps(listed) + " [citation:A](http://a.example)"
        result = await client.run("list", output=list[int])
        assert (result.data, len(result.sources)) == (listed, 1)
        urls = [f"https://a.example/{number}" for number in range(1000)]
        standin.script = lambda turn: Answer("See the report.", {"report.md": " ".join(urls)})
        assert [source.url for source in (await client.run("cite")).sources] == urls
        meta = output_of(await dispatch(dendrite, "df", prompt="cite"))["meta"]
        assert len(meta["sources"]) + meta["omitted_sources"] == 1000 and meta["sources"]
        standin.script = lambda turn: Question("Which?", [url * 4 for url in urls])
        with pytest.raises(InputRequired) as asking:
            await client.run("ask")
        assert len(asking.value.question.options) == 1000
    await synapse.close()


async def test_an_answer_near_the_size_of_a_signal_comes_whole_or_with_the_way_to_fetch_it(standin, dev_synapse):
    synapse = await connect_synapse(dev_synapse)
    dendrite = Dendrite(synapse=synapse)
    dendrite.attach_axon(DeerFlowAxon(neuron_id="df", deerflow_url=standin.url, drain_s=0))
    fits, too_long = 50_000, 70_000
    async with dendrite:
        while too_long - fits > 1:
            standin.script = lambda turn, chars=(chars := (fits + too_long) // 2): "a" * chars
            reply = (await dendrite.dispatch_and_wait(neuron="df", input={"prompt": "hi"}, timeout_s=30)).payload
            assert reply["output"]["response"] == "a" * chars if "output" in reply else reply.get("handle"), reply
            fits, too_long = (chars, too_long) if "output" in reply else (fits, chars)
    await synapse.close()
    assert 50_000 < fits < 60_000


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"modee": "pro"}, "did you mean mode?"),
        ({"mode": "turbo"}, "flash"),
        ({"key": " "}, "key"),
        ({"token_budget": 0}, "token_budget"),
        ({"files": "a.txt"}, "must be a list"),
        ({"files": ["absent"]}, "does not exist"),
        ({"files": [("../a", b"")]}, "Unsafe"),
        ({"model": "\udcff"}, "UTF-8"),
        ({"on_event": asyncio.sleep}, "plain function"),
        ({"output": asyncio.Event}, "pydantic"),
        ({"output": Company, "output_schema": {}}, "not both"),
    ],
)
async def test_a_bad_keyword_is_refused_before_anything_is_sent(options, problem):
    error = await failure(Client(transport=None).run("hi", **options))
    assert error.code == "BAD_INPUT" and problem in error.message


async def test_a_task_that_is_lost_is_sent_again_if_it_has_a_key(standin, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.client.dendrite.SILENCE_S", 0.3)
    inputs = []

    async def lose_the_first(input, context):
        inputs.append(input)
        return await (neuron(input) if len(inputs) > 1 else asyncio.sleep(60))

    dendrite = Dendrite(synapse=MemorySynapse())
    dendrite.attach_axon(Axon(neuron_id="deerflow", neuron_fn=lose_the_first))
    async with DeerFlowNeuron(deerflow_url=standin.url) as neuron, dendrite:
        assert (await Client.on(dendrite).run("@tokens 2", key="k")).text == words(2)
    assert len(standin.runs) == 1


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_request_waits_for_a_host_that_is_being_restarted(standin, embed_host, connect, is_new):
    namespace = f"n{secrets.token_hex(4)}"
    client = await connect(host := await embed_host(standin, namespace=namespace), "dendrite")
    handle = (await client.run("@tokens 2")).handle
    await host.stop()
    await asyncio.sleep(0.1)
    asking = asyncio.ensure_future(client.run("@tokens 2") if is_new else client.job(handle).result())
    await asyncio.sleep(0.1)
    await embed_host(standin, namespace=namespace)
    async with asyncio.timeout(20):  # a TASK that was lost would be waited for longer
        assert (await asking).text == words(2)
    assert len(standin.runs) == 1 + is_new


async def test_calls_outside_a_with_block_do_not_each_probe_the_namespace(standin):
    probes = []

    class CountsProbes(MemorySynapse):
        async def publish(self, subject, signal):
            probes.extend([signal] * subject.endswith(".DISCOVER"))
            await super().publish(subject, signal)

    dendrite = Dendrite(synapse=CountsProbes())
    async with DeerFlowNeuron(deerflow_url=standin.url) as neuron:
        dendrite.attach_axon(Axon(neuron_id="deerflow", neuron_fn=neuron))
        async with dendrite:
            client = Client.on(dendrite)
            for _ in range(30):
                assert await client.jobs() == []
    assert 0 < len(probes) < 30


async def test_a_first_task_that_is_lost_is_an_error_though_a_replica_answers_probes(standin, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.KEEPALIVE_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.PROBE_EVERY_S", 0.15)

    class LosesTasks(MemorySynapse):
        async def publish(self, subject, signal):
            if not subject.endswith(".TASK"):
                await super().publish(subject, signal)

    dendrite = Dendrite(synapse=LosesTasks())
    dendrite.attach_axon(DeerFlowAxon(neuron_id="deerflow", deerflow_url=standin.url))
    async with dendrite, asyncio.timeout(10):
        error = await failure(Client.on(dendrite).run("hi"))
    assert (error.code, error.recoverable) == ("UNREACHABLE", True) and "TASK was lost" in error.message
    assert not standin.runs


async def test_a_stock_axon_may_work_in_silence_for_longer_than_ours(standin, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.KEEPALIVE_S", 0.02)
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.PROBE_EVERY_S", 0.15)
    dendrite = Dendrite(synapse=MemorySynapse())
    dendrite.attach_axon(Axon(neuron_id="deerflow", neuron_fn=DeerFlowNeuron(deerflow_url=standin.url)))
    async with dendrite:
        assert (await Client.on(dendrite).run("@tokens 2 0.25")).text == words(2)


async def test_a_wrong_address_is_unreachable_at_once_and_names_what_is_there(
    serve, connect, standin, wire, monkeypatch
):
    monkeypatch.setattr("cosmo_deerflow.synadia.remote.DISCOVERY_S", 0.3)
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.PROBE_EVERY_S", 0.1)
    monkeypatch.setattr("cosmo_deerflow.synapse.liveness.ABSENT_S", 0.3)
    await serve(standin)
    heard = []
    async with serve.host.orchestrator() as dendrite:
        client = await connect(serve.host, agent="dg") if wire == "nats" else Client.on(dendrite, "deerflo")
        error = await failure(client.run("hi", key="k", on_event=heard.append))
    assert (error.code, error.recoverable, heard) == ("UNREACHABLE", True, [])
    assert (serve.host.owner if wire == "nats" else "deerflow") in error.message


@pytest.mark.slow
async def test_the_answer_arrives_whole_although_nats_is_restarted(nats_server, standin, serve):
    client, heard = await serve(standin, nats_url=nats_server.url), []
    running = asyncio.create_task(client.run("@tokens 60 0.1", on_event=heard.append))
    await until(lambda: any(isinstance(event, events.Text) for event in heard))
    nats_server.stop()
    await asyncio.to_thread(nats_server.start)
    assert ((await running).text, len(standin.runs)) == (words(60), 1)


@pytest.mark.slow
async def test_with_job_events_a_queued_job_is_fetched_only_once_it_has_ended(embed_host, connect, standin):
    host = await embed_host(standin, job_queue=f"Q{secrets.token_hex(4)}", max_runs=10)
    client = await connect(host)
    jobs = await asyncio.gather(*(client.start(f"{n}\n@tokens 5 0.1", key=str(n)) for n in range(150)))
    async with await nats.connect(host.nats_url) as nc:
        requests = await nc.subscribe(f"agents.prompt.df.{host.owner}.default")
        await nc.flush()
        texts = [(await job.result()).text async for job in client.as_completed(jobs)]
        assert (texts, requests.pending_msgs, len(standin.runs)) == ([words(5)] * 150, 150, 150)


async def test_in_a_named_session_an_answer_goes_before_a_waiting_prompt(embed_host, connect, standin):
    client = await connect(await embed_host(standin, session="ops"), session="ops")
    asking, heard = await failure(client.run("@options")), []
    other = asyncio.create_task(client.run("@history", on_event=heard.append))
    await until(lambda: events.Queued() in heard)
    assert unwrapped((await client.job(asking.handle).answer(2)).text) == "echo: SQLite"
    assert unwrapped((await other).text).endswith("@options | SQLite | @history")
