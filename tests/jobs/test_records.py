"""A finished job is a record."""

import asyncio
import base64
import random

import pytest

from cosmo_deerflow.jobs.recorder import CHUNKS_AT_ONCE
from cosmo_deerflow.store.texts import CHUNK_BYTES, TextStore
from cosmo_deerflow.testing import Answer, StandInGateway
from tests.chaos.scripts import present
from tests.harness.gateways import LOGIN, GatewayAt
from tests.jobs.conftest import contents, play

OTHER = ("other@example.com", "another-password")


async def test_a_jobs_file_keeps_its_bytes_when_a_later_job_writes_over_it(gateway, replica):
    host = await replica(gateway)
    first = await host.ok(play(*present("memo.md", "BUY"), {"text": "Done."}), conversation="case")
    second = await host.ok(play(*present("memo.md", "SELL"), {"text": "Done."}), conversation="case")
    assert (contents(first), contents(second)) == ({"memo.md": "BUY"}, {"memo.md": "SELL"})
    handle = first["meta"]["handle"]
    assert contents(await host.ok(action="result", handle=handle)) == {"memo.md": "BUY"}
    assert contents(await host.ok(action="file", handle=handle, filename="memo.md")) == {"memo.md": "BUY"}


async def test_a_record_outlives_its_thread_but_its_conversation_does_not(gateway, replica):
    host, schema = await replica(gateway), {"type": "object"}
    prompt = play(*present("memo.md", "See [citation:A](https://a.example/x)"), {"text": '{"n": 1}'})
    first = await host.ok(prompt, key="k", conversation="case", output_schema=schema)
    await asyncio.to_thread(gateway.call, "DELETE", f"/api/threads/{first['meta']['thread_id']}")
    assert (first["data"], len(first["meta"]["sources"])) == ({"n": 1}, 1)
    assert await (await replica(gateway)).ok(prompt, key="k", conversation="case", output_schema=schema) == first
    assert (await host("more", conversation="case"))["code"] == "NOT_FOUND"
    assert [job["state"] for job in await host.jobs()] == ["completed"]


async def test_a_question_whose_thread_is_gone_cannot_be_answered(gateway, replica):
    host = await replica(gateway)
    asked = await host("@ask")
    await asyncio.to_thread(gateway.call, "DELETE", f"/api/threads/{asked['context']['thread_id']}")
    assert (await host.answer(asked, "Oslo"))["code"] == "NOT_FOUND"


async def test_a_finished_jobs_tool_calls_come_from_its_record_while_deerflow_is_down(standin, embed_host):
    async with (await embed_host(standin)).caller() as caller:
        first = await caller.ask("@loop 2")
        await standin.crash()
        again = await caller.ask(f"/result {first.handle}")
    assert [again.details(kind) for kind in ("tool_use", "tool_result")] == [
        first.details(kind) for kind in ("tool_use", "tool_result")
    ]
    assert (again.answer, len(again.details("tool_use"))) == (first.answer, 2)


@pytest.mark.parametrize("is_copied", [True, False])
async def test_a_large_file_comes_in_pieces_and_never_with_other_bytes(standin, replica, monkeypatch, is_copied):
    monkeypatch.setattr("cosmo_deerflow.jobs.recorder.MAX_COPIED_BYTES", 1 << 30 if is_copied else 1 << 20)
    content = random.Random(1).randbytes((9 << 20) + 7)
    standin.script = lambda turn: Answer("Done.", {"big.bin": content})
    host = await replica(standin)
    handle = (await host.ok("Report"))["meta"]["handle"]

    async def piece(offset):
        reply = await host(action="file", handle=handle, filename="big.bin", offset=offset)
        return reply.get("message") or base64.b64decode(reply["meta"]["artifacts"][0]["content"])

    for offset in (0, 5, CHUNK_BYTES, CHUNKS_AT_ONCE * CHUNK_BYTES - 3, len(content) - 2, len(content)):
        assert await piece(offset) == content[offset : offset + CHUNK_BYTES]
    next(iter(standin.threads.values())).outputs["big.bin"] = content[::-1]
    assert await piece(0) == content[:CHUNK_BYTES] if is_copied else "was changed" in await piece(0)


async def test_the_pieces_of_a_file_read_their_jobs_output_once(standin, replica, monkeypatch):
    standin.script = lambda turn: Answer("Done.", {"a.txt": "abc"})
    host, reads, read = await replica(standin), [], TextStore.outputs
    handle = (await host.ok("Report"))["meta"]["handle"]
    monkeypatch.setattr(TextStore, "outputs", lambda store, job, **how: reads.append(job) or read(store, job, **how))
    pieces = [contents(await host.ok(action="file", handle=handle, filename="a.txt", offset=at)) for at in range(3)]
    assert ([piece["a.txt"] for piece in pieces], len(reads)) == (["abc", "bc", "c"], 1)


async def test_a_file_that_was_missing_from_one_turn_is_found_in_the_next(gateway, replica):
    host = await replica(gateway)
    asked = await host("@ask", key="k")
    assert (await host(action="file", key="k", filename="memo.md"))["code"] == "NOT_FOUND"
    await host.answer(asked, play(*present("memo.md", "BUY"), {"text": "Done."}))
    assert contents(await host.ok(action="file", key="k", filename="memo.md")) == {"memo.md": "BUY"}


@pytest.mark.parametrize("scheme", ["https://", "HTTP://", "https\\://", "http&#58;//"])
async def test_an_address_is_a_source_wherever_the_pieces_of_its_file_are_cut(standin, replica, monkeypatch, scheme):
    monkeypatch.setattr("cosmo_deerflow.jobs.recorder.CHUNKS_AT_ONCE", 1)
    monkeypatch.setattr("cosmo_deerflow.jobs.recorder.CHUNK_BYTES", 16)
    files = {f"{at}.md": f"{' ' * 8}\n{'x' * at} {scheme}a.example/{at}" for at in range(16)}
    standin.script = lambda turn: Answer("Done.", files | {"other.txt": f"{scheme}b.example", "plain.md": "On HTTP"})
    found = (await (await replica(standin)).ok("Report"))["meta"]["sources"]
    assert sorted(source["url"].partition("//")[2] for source in found) == sorted(f"a.example/{n}" for n in range(16))


async def test_programs_with_different_logins_share_a_store_and_nothing_in_it(replica, short_leases):
    async with StandInGateway(login=LOGIN, accounts=dict([OTHER])) as standin:
        ours = await replica(GatewayAt(standin.url, LOGIN))
        theirs = await replica(GatewayAt(standin.url, OTHER), delete_threads_after_days=1e-6)
        done, left = await ours.ok("secret", key="k"), await ours.detach("@sleep 60")
        await ours.neuron.aclose()
        await asyncio.sleep(0.5)
        for job in ({"key": "k"}, {"handle": done["meta"]["handle"]}, {"handle": left["job_id"]}):
            assert (await theirs(action="stop", **job))["code"] == "NOT_FOUND"
        assert (await theirs.jobs(), theirs.reports) == ([], [])
        again = await replica(GatewayAt(standin.url, (LOGIN[0], LOGIN[1])))
        assert [job["state"] for job in await again.jobs()] == ["running", "completed"]
        await asyncio.gather(theirs.neuron.aclose(), again.neuron.aclose())


@pytest.mark.parametrize("text", ["a\0b", "'); DROP TABLE cosmo_jobs; --", "$1 {now} ?1 %s", "数据🦌"])
async def test_callers_text_stays_text_in_the_store(standin, replica, text):
    standin.script = lambda turn: text
    host, name = await replica(standin), text.replace("\0", "")
    await host.ok(name, key=name * 30, conversation=name)
    assert (await host.ok(action="result", key=name * 30))["response"] == text
    assert [(job["key"], job["conversation"]) for job in await host.jobs()] == [(name * 30, name)]
