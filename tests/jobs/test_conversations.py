import asyncio

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.harness.callers import code_of, dispatch, inline, output_of, unwrapped, words
from tests.jobs.conftest import play, question


@pytest.mark.parametrize("key", [None, "k"])
async def test_any_handle_leads_to_where_the_job_stands(gateway, replica, key):
    host = await replica(gateway)
    first = await host("@ask", key=key)
    second = await host.answer(first, "@options")
    handle = first["context"]["handle"]
    assert (await host(action="result", handle=handle))["question"] == "Which database?"
    await host.answer(second, "@tokens 2")
    await host.ok("another job", conversation=first["context"]["conversation"])
    assert (await host.ok(action="result", handle=handle))["response"] == words(2)


async def test_a_file_presented_before_a_question_can_be_fetched_after_it(standin, replica):
    path = "/mnt/user-data/outputs/draft.md"
    write = {"calls": [["write_file", {"description": "d", "path": path, "content": "draft"}]]}
    host = await replica(standin)
    asked = await host(play(write, {"calls": [["present_files", {"filepaths": [path]}]]}, question("Good?")), key="k")
    await host.answer(asked, "@tokens 1")
    piece = await host.ok(action="file", key="k", filename="draft.md")
    assert piece["meta"]["artifacts"][0]["content"] == inline("draft.md", b"draft")["content"]


async def test_two_replicas_with_one_conversation_never_swap_its_files(gateway, replica):
    hosts = [await replica(gateway) for _ in range(2)]
    for round in range(3):
        key = f"case {round}"
        sends = (
            h("@read f.txt", conversation=key, attachments=[inline("f.txt", b"from %d" % n)])
            for n, h in enumerate(hosts)
        )
        replies = await asyncio.gather(*sends)
        # The later one is refused, or runs afterwards with its file under another name.
        assert sum(f"from {n}" in reply.get("response", "") for n, reply in enumerate(replies)) == 1
        assert {reply.get("code") for reply in replies} <= {None, "BUSY"}


async def test_a_background_run_does_not_answer_a_question(standin, replica):
    host = await replica(standin)
    asked = await host("@options")
    await standin.add_background_run(asked["context"]["thread_id"], "A task has finished.")
    assert (await host(action="result", handle=asked["context"]["handle"]))["question"] == "Which database?"
    assert unwrapped((await host.answer(asked, "2"))["response"]) == "echo: SQLite"


async def test_stopping_a_job_closes_its_question(standin, replica):
    host = await replica(standin)
    asked = await host("@risk", conversation="case")
    assert (await host.ok(action="stop", handle=asked["context"]["handle"]))["meta"]["stopped"] is True
    assert (await host.answer(asked, "yes"))["code"] == "ALREADY_ANSWERED"
    assert (await host(action="result", handle=asked["context"]["handle"]))["code"] == "RUN_CANCELLED"


async def test_asking_a_question_again_takes_no_more_room(standin, embed_host, scope):
    host = await embed_host(standin, synadia=False, namespace=scope)
    async with host.orchestrator() as orchestrator:
        handle = (await dispatch(orchestrator, prompt="@ask")).payload["context"]["handle"]
        [thread] = standin.threads.values()
        sizes = []
        for _ in range(4):
            await dispatch(orchestrator, action="result", handle=handle)
            sizes.append(len(thread.metadata))
        assert len(set(sizes)) == 1
        async with await orchestrator.dispatch(neuron="deerflow", input={"action": "result", "handle": handle}) as path:
            asked = await path.wait(30)
            await dispatch(orchestrator, action="result", handle=handle)
            await orchestrator.respond_to_clarification(asked, answer="@tokens 2")
            assert output_of(await path.wait(30))["response"] == words(2)
        assert code_of(await dispatch(orchestrator, clarification={"answer": "x"})) == "NOT_FOUND"


async def test_no_nul_reaches_the_metadata(replica):
    async with StandInGateway(database="postgres") as gateway:
        host = await replica(gateway)
        assert (await host("hi", conversation="a\0b"))["code"] == "BAD_INPUT"
        assert (await host("hi", key="a\0b"))["code"] == "BAD_INPUT"
        asked = await host(play(question("Which\0 one?")), output_schema={"description": "\0"})
        assert asked["question"] == "Which\0 one?"
        assert [job["state"] for job in await host.jobs()] == ["input_required"]
        await host.neuron.aclose()


@pytest.mark.parametrize(
    ("input", "problem"),
    [
        ({"prompt": "hi", "conversaton": "x"}, "did you mean conversation?"),
        ({"prompt": "hi", "max_tokens": 5}, "unknown field 'max_tokens'"),
        ({"prompt": "hi", "query": "other"}, "send one of them"),
        ({"prompt": "hi", "handle": "h"}, "takes no handle"),
        ({"clarification": {"answer": {"city": "x" * 4_000_001}}}, "longer than"),
    ],
    ids=["misspelt", "unknown", "two prompts", "handle", "long form"],
)
async def test_nothing_in_an_input_is_dropped_unseen(standin, replica, input, problem):
    refusal = await (await replica(standin))(**input)
    assert (refusal["code"], problem in refusal["message"], standin.runs) == ("BAD_INPUT", True, [])


async def test_a_prompt_that_fails_with_no_run_is_logged_without_its_text(standin, replica, caplog):
    await (await replica(standin))("a private matter", mode="pro", model="private-model", conversation="c1_" + "0" * 32)
    assert "outcome=not_found caller=workflow" in caplog.text and "private" not in caplog.text
