"""DeerFlow's questions as `query` chunks."""

import asyncio

import pytest
from synadia_ai.agents import Envelope

from tests.harness.callers import attached, until, unwrapped


async def test_a_plain_question_is_asked_once_and_alone(caller):
    heard = await caller.ask("@ask", replies=["Paris"])
    assert [query.prompt for query in heard.questions] == ["Which city?"]
    assert unwrapped(heard.answer) == "One question. \n\necho: Paris"


async def test_a_number_picks_an_option(caller):
    heard = await caller.ask("@options", replies=["2"])
    assert heard.questions[0].prompt.startswith("Which database?\n\nBoth would work.\n\n1. PostgreSQL\n2. SQLite")
    assert heard.details("question")[0]["options"] == ["PostgreSQL", "SQLite"]
    assert unwrapped(heard.answer).endswith("echo: SQLite")


@pytest.mark.parametrize(
    "reply", ['{"city": "Oslo", "days": 3}', Envelope(prompt='{"city": "Oslo", "days": 3}'), "City: Oslo\r\ndays: 3"]
)
async def test_a_form_takes_json_or_lines(caller, reply):
    heard = await caller.ask("@form", replies=[reply])
    assert "- cabin: Cabin (economy | business)" in heard.questions[0].prompt
    assert unwrapped(heard.answer).endswith("echo: city: Oslo\ndays: 3")


async def test_a_reply_that_does_not_fit_is_asked_for_again_before_any_run(caller):
    heard = await caller.ask("@form", replies=["days: 3", "", "city: Oslo"])
    assert [query.prompt.split("\n")[0][-30:] for query in heard.questions[1:]] == [
        '"city" is a required property.',
        "The answer is empty.",
    ]
    assert len(heard.details("run")) == 2 and unwrapped(heard.answer).endswith("city: Oslo")


async def test_several_questions_in_a_row_and_a_file_in_the_reply(caller):
    with_file = Envelope(prompt="@read n.txt", attachments=attached(("n.txt", b"noted")))
    heard = await caller.ask("@ask", replies=["@risk", with_file])
    assert [query.prompt for query in heard.questions] == ["Which city?", "Delete 200 files?"]
    assert heard.answer == "One question. \n\nOne question. \n\nFILE: noted"
    assert heard.details("summary")[0]["usage"]["input_tokens"] == 400


async def test_no_reply_is_an_error_that_says_so_and_the_question_stays_open(gateway, embed_host):
    host = await embed_host(gateway, query_timeout_s=0.3)
    async with host.caller() as caller:
        heard = await caller.ask("/mode pro @ask")
        assert heard.code == 500 and "query_timeout_s" in heard.error and f"/result {heard.handle}" in heard.error
        # @todos works only in pro mode, so the answer resumes the run as it was asked.
        assert (await caller.ask(f"/result {heard.handle}", replies=["@todos"])).details("plan")


async def test_a_second_answer_is_refused(caller):
    first, listening = caller.begin("@ask")
    await until(lambda: first.questions)
    second = await caller.ask(f"/result {first.handle}", replies=["Rome"])
    assert unwrapped(second.answer).endswith("echo: Rome")
    await first.questions[0].reply("Paris")
    assert (await asyncio.wait_for(listening, 30)).code == 409 and "already answered" in first.error
    assert first.error.endswith(second.handle)
