import asyncio

import pytest

from cosmo_deerflow.testing import ToolCall
from tests.harness.callers import until


@pytest.fixture
def study(either):
    """A job that looks something up, then thinks until `done` is set."""

    class Study:
        lookups = thoughts = 0
        done = asyncio.Event()

    def look_up(arguments):
        Study.lookups += 1
        return "42"

    async def script(turn):
        if not turn.results:
            return ToolCall("look_up", {})
        Study.thoughts += 1
        await Study.done.wait()
        return f"It is {turn.results[0].text}."

    either.script, either.tools = script, {"look_up": look_up}
    return Study


async def test_a_run_goes_on_from_its_checkpoint_for_all_who_wait(either, study, replica):
    owner, other = await replica(either), await replica(either)
    waiting = [asyncio.create_task(host.ok("Study", key="k")) for host in (owner, other)]
    for crashes in (1, 2):
        await until(lambda: study.thoughts == crashes)  # noqa: B023
        await either.restart()
    await until(lambda: study.thoughts == 3)
    study.done.set()
    replies = [*await asyncio.gather(*waiting), await other.ok(action="result", key="k")]
    assert ([reply["response"] for reply in replies], study.lookups) == (["It is 42."] * 3, 1)
    reports = owner.reports + other.reports
    assert [report.outcome for report in reports] == ["resumed", "resumed", "answer"]
    assert {reply["meta"]["total_usage"]["total_tokens"] for reply in replies} == {sum(r.tokens for r in reports)}
    assert {reply["meta"]["usage"]["input_tokens"] for reply in replies} == {200}


async def test_a_streaming_caller_gets_the_whole_answer_once(either, study, embed_host):
    async with (await embed_host(either)).caller() as caller:
        _, asking = caller.begin("Study")
        await until(lambda: study.thoughts)
        await either.restart()
        study.done.set()
        heard = await asking
        assert (heard.answer, len(heard.details("tool_use"))) == ("It is 42.", 1)
        assert (await caller.ask(f"/result {heard.handle}")).answer == "It is 42."


async def test_past_max_resumes_the_job_fails_and_says_how_to_go_on(either, study, replica):
    host = await replica(either, max_resumes=1)
    waiting = asyncio.create_task(host("Study", key="k"))
    for crashes in (1, 2):
        await until(lambda: study.thoughts == crashes)  # noqa: B023
        await either.restart()
    error = await waiting
    assert (error["code"], error["recoverable"], "/continue" in error["message"]) == ("RUN_FAILED", True, True)
    assert (await host(action="result", key="k") == error, len(either.runs)) == (True, 2)
    study.done.set()
    assert ((await host.ok("Study", key="k"))["response"], study.lookups) == ("It is 42.", 1)


async def test_a_prompt_that_was_lost_before_it_was_stored_is_sent_again(either, replica):
    host = await replica(either)
    await host.ok("@tokens 1", conversation="case")
    either.stall_next_run("start")
    started = await host.detach("@tokens 3", conversation="case")
    await either.restart()
    assert (await host.ok(action="result", handle=started["handle"]))["response"] == "w0 w1 w2 "


async def test_an_interrupted_run_is_never_resumed(either, study, replica):
    waiting = asyncio.create_task((await replica(either))("Study"))
    await until(lambda: study.thoughts)
    await either.shutdown()
    await either.restart()
    error = await waiting
    assert (error["code"], f"/continue {error['conversation']}" in error["message"]) == ("RUN_CANCELLED", True)
    assert len(either.runs) == 1


async def test_a_job_that_is_stopped_between_its_runs_is_not_resumed(either, study, replica):
    old = await replica(either)
    started = await old.detach("Study")
    await until(lambda: study.thoughts)
    await old.neuron.aclose()
    await either.restart()
    new = await replica(either)
    assert (await new.ok(action="stop", handle=started["handle"]))["meta"]["stopped"] is True
    assert (await new(action="result", handle=started["handle"]))["code"] == "RUN_CANCELLED"
    assert len(either.runs) == 1
