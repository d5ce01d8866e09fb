"""Leaving a run and coming back, as a caller who sends only text."""

import asyncio
import random
from hashlib import sha256

import psutil
import pytest

from cosmo_deerflow.testing import Answer, StandInGateway, ToolCall
from tests.harness.callers import calling, until, unwrapped, words
from tests.harness.processes import cli


async def test_a_detached_run_is_followed_live_and_read_again_later(caller):
    detached = await caller.ask("/detach @tokens 20 0.05")
    assert detached.answer == detached.handle
    assert (await caller.ask(f"/result {detached.handle}")).answer == words(20)
    assert (await caller.ask(f"/result {detached.handle}")).answer == words(20)


@pytest.mark.slow
async def test_a_result_outlives_its_host_and_later_turns(gateway, start_host, nats_server):
    host = await start_host(gateway)
    async with calling(nats_server.url) as caller:
        first = await caller.ask("@artifact")
        second = await caller.ask(f"/detach /continue {first.conversation} @tokens 20 0.05")
        host.kill()
        await start_host(gateway)
        later, again = await caller.ask(f"/result {second.handle}"), await caller.ask(f"/result {first.handle}")
    assert (later.answer, later.files) == (words(20), {})
    assert (again.answer, again.files, again.conversation) == ("Report ready.", first.files, first.conversation)


@pytest.mark.parametrize("version", ["2.0", "2.1"])
async def test_summarization_loses_no_result(embed_host, version):
    async with StandInGateway(version=version) as standin:
        host = await embed_host(standin)
        async with host.caller() as caller:
            first = await caller.ask("@artifact")
            [thread_id] = standin.threads
            standin.summarize(thread_id)
            own = await caller.ask(f"/result {first.handle}", stream=False)
            await caller.ask(f"/continue {first.conversation} @tokens 3")
            standin.summarize(thread_id)
            after = await caller.ask(f"/result {first.handle}", stream=False)
    assert [(heard.answer, heard.files) for heard in (own, after)] == [("Report ready.", first.files)] * 2


async def test_summarization_loses_no_file_that_a_later_run_presented_again(embed_host):
    async with StandInGateway(version="2.0") as standin:  # its summary takes the run's own tool calls too
        host = await embed_host(standin)
        async with host.caller() as caller:
            first = await caller.ask("@artifact 1")
            revised = await caller.ask(f"/continue {first.conversation} @artifact 2")
            [thread_id] = standin.threads
            standin.summarize(thread_id)
            own = await caller.ask(f"/result {revised.handle}")
            last = await caller.ask(f"/continue {first.conversation} @tokens 3")
            after = await caller.ask(f"/file {revised.handle} 0 report.md")
            without = await caller.ask(f"/result {last.handle}")
    assert len(revised.files["report.md"]) > len(first.files["report.md"])
    assert (own.files, after.files, without.files) == (revised.files, revised.files, {})


async def test_a_file_that_is_presented_again_belongs_to_both_runs(caller):
    first = await caller.ask("@artifact 1")
    again = await caller.ask(f"/continue {first.conversation} @artifact 1")
    last = await caller.ask(f"/continue {first.conversation} hello")
    results = [await caller.ask(f"/result {heard.handle}") for heard in (first, again, last)]
    assert [list(heard.files) for heard in results] == [["report.md"], ["report.md"], []]


async def test_a_run_that_failed_at_its_start_is_not_given_the_answer_before_it(gateway, embed_host):
    host = await embed_host(gateway, allowed_assistants="ghost")
    async with host.caller() as caller:
        first = await caller.ask("hello")
        failed = await caller.ask(f"/continue {first.conversation} /assistant ghost hi")
        again = await caller.ask(f"/result {failed.handle}")
    assert (failed.code, again.code, again.text) == (500, 500, "")


async def test_a_failed_runs_result_is_its_failure(caller):
    failed = await caller.ask("/detach @fail 401")
    for _ in ("live", "stored"):
        assert "401" in (await caller.ask(f"/result {failed.handle}")).error


async def test_a_detached_runs_question_is_asked_of_whoever_returns(caller):
    detached = await caller.ask("/detach @options")
    assert unwrapped((await caller.ask(f"/result {detached.handle}", replies=["1"])).answer).endswith("PostgreSQL")
    answered = await caller.ask(f"/result {detached.handle}")
    assert not answered.questions and unwrapped(answered.answer) == "echo: PostgreSQL"


async def test_stop_cancels_the_run_for_its_caller_and_for_later_results(caller):
    heard, listening = caller.begin("@tokens 600 0.05")
    await until(lambda: heard.text)
    assert (await caller.ask(f"/stop {heard.handle}")).answer == "The run is stopped."
    assert "stopped" in (await listening).error
    assert "stopped" in (await caller.ask(f"/result {heard.handle}")).error


async def test_stop_says_so_if_the_run_had_finished(caller):
    done = await caller.ask("hello")
    assert (await caller.ask(f"/stop {done.handle}")).answer == "The run had already finished."


async def test_a_busy_conversation_refuses_through_any_replica(gateway, embed_host):
    host, _ = await embed_host(gateway), await embed_host(gateway)
    count = 600 if gateway.is_real else 80
    async with host.caller() as caller:
        heard, listening = caller.begin(f"@tokens {count} 0.04")
        await until(lambda: heard.text)
        refused = await asyncio.gather(*(caller.ask(f"/continue {heard.conversation} hi") for _ in range(8)))
        assert {other.code for other in refused} == {409}
        assert (await listening).answer == words(count)


async def test_handles_and_keys_work_only_on_their_own_subject(gateway, caller, embed_host):
    mine = await caller.ask("hello")
    host = await embed_host(gateway)
    async with host.caller() as other:
        for text in (f"/result {mine.handle}", f"/stop {mine.handle}", f"/continue {mine.conversation} hi"):
            assert (await other.ask(text)).code == 404


@pytest.mark.slow
async def test_a_50_mib_report_comes_exact_in_pieces_with_flat_memory(standin, start_host, nats_server):
    host = psutil.Process((await start_host(standin)).process.pid)
    async with calling(nats_server.url) as caller:
        await caller.ask("@artifact 1")
        report = random.Random(1).randbytes(50 << 20)
        standin.script = lambda turn: Answer("Done.", {"report.md": report})
        before = peak = host.memory_info().rss
        handle = (await caller.ask("Report")).handle
        announced = await caller.ask(f"/result {handle}")
        assert announced.details("file") == [{"filename": "report.md", "size": len(report)}]
        assert f"/file {handle} 0 report.md" in announced.answer
        got = bytearray()
        while len(got) < len(report):
            got += (await caller.ask(f"/file {handle} {len(got)} report.md")).files["report.md"]
            peak = max(peak, host.memory_info().rss)
        assert sha256(got).digest() == sha256(report).digest()  # pytest would take minutes to show a difference
        assert peak - before < 20 << 20
        assert (await caller.ask(f"/file {handle} {len(report) + 1} report.md")).code == 400
        assert (await caller.ask(f"/file {handle} 0 ../uploads/x")).code == 404


@pytest.mark.parametrize("content", [None, b"", b"\xff\r\n\x00"])
async def test_a_file_comes_as_it_was_when_its_job_ended(standin, embed_host, tmp_path, content):
    presented = {} if content is None else {"report.md": content}

    def script(turn):
        if not turn.results:
            return ToolCall("present_files", {"filepaths": ["/mnt/user-data/outputs/report.md"]})
        next(iter(standin.threads.values())).outputs = dict(presented)
        return "Report ready."

    standin.script, host = script, await embed_host(standin)
    async with host.caller() as caller:
        handle = (await caller.ask("Report")).handle
        next(iter(standin.threads.values())).outputs = {"report.md": b"later"}
        heard = await caller.ask(f"/result {handle}")
        flags = ["--nats-url", host.nats_url, "--owner", host.owner, "--out-dir", tmp_path]
        if not content:  # each of these starts a process
            piped = await asyncio.to_thread(cli, "ask", "--result", handle, *flags)
            assert (piped.stdout, "does not exist" in piped.stderr) == (
                ("", True) if content is None else ("Report ready.", False)
            )
    assert (heard.files, "does not exist" in heard.answer) == (presented, content is None)


@pytest.mark.slow
async def test_an_upload_goes_through_the_object_store_and_is_deleted(gateway, run_command, shared_nats):
    flags = ["--nats-url", shared_nats.url, "--owner", "objects", "--object-store", "uploads"]
    await run_command("start", *flags, env=gateway.env)
    async with calling(shared_nats.url, owner="objects") as caller:
        store = await caller.nc.jetstream().object_store(caller.agent.metadata["object_store"])
        await store.put("big", b"x" * (50 << 20))
        await store.put("small", b"noted")
        objects = [{"filename": "big.bin", "object": "big"}, {"filename": "n.txt", "object": "small"}]
        heard = await caller.ask("@read n.txt", objects=objects)
        assert heard.answer == "FILE: noted"
        assert "no object 'big'" in (await caller.ask("again", objects=objects)).error
        assert (await store.status()).size < 10_000
