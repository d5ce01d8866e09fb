"""What only a Gateway of the test's own can be made to do."""

import pytest

from cosmo_deerflow.testing import StandInGateway
from tests.answers.test_whole_answers import play, todo
from tests.harness.callers import until, words


@pytest.mark.parametrize("version", ["2.0", "2.1"])
async def test_a_promise_to_begin_is_no_answer_after_a_crash(embed_host, version):
    prompt = play({"calls": [todo("in_progress")]}, {"text": "I will now begin."}, {"text": "Late", "sleep": 600})
    async with StandInGateway(version=version) as standin:
        host = await embed_host(standin, max_resumes=0)
        async with host.caller() as caller:
            heard, listening = caller.begin(prompt, mode="pro")
            await until(lambda: standin.model_calls("@play") == 3)
            await standin.restart()
            for told in (await listening, await caller.ask(f"/result {heard.handle}")):
                [error] = told.details("error")
                assert (error["code"], error["recoverable"]) == ("RUN_FAILED", True) and "restarted" in told.error


async def test_on_2_0_a_first_prompt_that_was_stopped_before_it_began_stays_in_its_place(embed_host):
    async with StandInGateway(version="2.0") as standin, (await embed_host(standin)).caller() as caller:
        standin.stall_next_run("input")
        stopped = await caller.ask("/detach @tokens 5")
        await caller.ask(f"/stop {stopped.handle}")
        assert (await caller.ask(f"/continue {stopped.conversation} @tokens 2")).answer == words(2)


async def test_a_forbidden_file_is_an_error_that_says_so(embed_host):
    async with StandInGateway(forbidden_files={"report.md"}) as standin, (await embed_host(standin)).caller() as caller:
        heard = await caller.ask("@artifact")
    assert heard.code == 500 and "'report.md' (HTTP 403)" in heard.error


async def test_the_browsers_frames_are_not_sent_as_files(embed_host):
    async with StandInGateway(browser=True) as standin, (await embed_host(standin)).caller() as caller:
        heard = await caller.ask('@call browser_navigate {"url": "https://a.example"}')
    assert heard.answer.startswith("RESULT") and not heard.files
