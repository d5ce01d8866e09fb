"""Untidy models end to end: on both sides, live and from `/result`, on the stand-in and on real Gateways."""

import asyncio
import json
import uuid

import pytest

from cosmo_deerflow import Client
from cosmo_deerflow.synadia.chunks import MESSAGE_WITHDRAWN
from tests.harness.callers import code_of, dispatch, output_of, words

LS = ["ls", {"description": "x", "path": "/mnt/user-data/workspace"}]
REPORT = "/mnt/user-data/outputs/r.md"
FORCED = (
    "[FORCED STOP] Repeated tool calls exceeded the safety limit. Producing final answer with results collected so far."
)


def play(*replies):
    return "@play " + json.dumps(replies).replace("<", "\\u003c")


def todo(status):
    return ["write_todos", {"todos": [{"content": "Write", "status": status}]}]


@pytest.mark.parametrize(
    ("replies", "cause", "text"),
    [
        ([{"text": "The causes are: first, the", "finish": "length"}], "output limit", "The causes are: first, the"),
        ([{"calls": [LS]}, {"reasoning": "hm", "finish": "length"}], "output limit", ""),
        ([{"text": "To make it, take", "finish": "content_filter"}], "content filter", "To make it, take"),
        ([{"text": "Partial.", "calls": [LS], "finish": "content_filter"}], "content filter", "Partial."),
        ([{"text": "So so so", "finish": "repetition_truncation"}], "repetition_truncation", "So so so"),
        ([{"text": ""}], "no answer", ""),
        ([{"calls": [LS]}], "loop guard", ""),
        ([{"text": "Let me look.", "calls": [["ls", "path=."]]}], "malformed tool call", "Let me look."),
        ([{"text": "Let me look.", "calls": [["ls", "{path: ."]]}], "before its answer", "Let me look."),
    ],
    ids=[
        "length",
        "length-thinking",
        "filter",
        "filter-call",
        "unknown",
        "empty",
        "loop",
        "broken-call",
        "mended-call",
    ],
)
async def test_a_cut_or_missing_answer_is_incomplete_and_its_text_is_kept(caller, orchestrator, replies, cause, text):
    heard, signal = await asyncio.gather(caller.ask(play(*replies)), dispatch(orchestrator, prompt=play(*replies)))
    for told in (heard, await caller.ask(f"/result {heard.handle}")):
        assert (told.code, told.details("error")[0]["code"]) == (500, "INCOMPLETE")
        assert cause in told.error and "/continue" in told.error
        assert told.text.endswith(text) and "FORCED STOP" not in told.text and "safety-related" not in told.text

    handle = signal.payload["handle"]
    for error in (signal, await dispatch(orchestrator, action="result", handle=handle)):
        assert code_of(error) == "INCOMPLETE" and cause in error.payload["message"]
    assert output_of(await dispatch(orchestrator, action="file", handle=handle))["response"] == text


async def test_after_a_cut_the_files_can_be_had_and_the_conversation_goes_on(caller):
    write = ["write_file", {"description": "x", "path": REPORT, "content": "# Report"}]
    present = ["present_files", {"filepaths": [REPORT]}]
    heard = await caller.ask(play({"calls": [write]}, {"calls": [present]}, {"text": "In sum", "finish": "length"}))
    later = await caller.ask(f"/result {heard.handle}")
    assert [(told.code, told.text, told.files) for told in (heard, later)] == [
        (500, "In sum", {"r.md": b"# Report"})
    ] * 2
    assert (await caller.ask(f"/continue {heard.conversation} @tokens 2")).answer == words(2)
    assert "output limit" in (await caller.ask(f"/result {heard.handle}")).error


@pytest.mark.parametrize(
    ("replies", "mode", "answer"),
    [
        (
            [{"calls": [todo("in_progress")]}, {"text": "REPORT"}, {"calls": [todo("completed")]}, {"text": "Done."}],
            "pro",
            "REPORT\n\nDone.",
        ),
        ([{"text": "R1 reasons between <think> and </think> tags."}], "flash", None),
        ([{"text": "<thinking>hm</thinking>\n\nSo."}], "flash", "So."),
        ([{"text": f"DeerFlow says:\n\n{FORCED}"}], "flash", None),
    ],
    ids=["report-and-sign-off", "quoted-tags", "think-block", "quoted-notice"],
)
async def test_the_answer_is_the_models_and_all_of_it(caller, orchestrator, replies, mode, answer):
    prompt, answer = play(*replies), answer or replies[0]["text"]
    heard, signal = await asyncio.gather(
        caller.ask(prompt, mode=mode), dispatch(orchestrator, prompt=prompt, mode=mode)
    )
    output = output_of(signal)
    again = output_of(await dispatch(orchestrator, action="result", handle=output["meta"]["handle"]))
    later = await caller.ask(f"/result {heard.handle}")
    assert [heard.answer, later.answer, output["response"], again["response"]] == [answer] * 4


@pytest.mark.parametrize("options", [[{"label": "Red", "description": "warm"}, "Blue"], {"item": ["Red", "Blue"]}])
async def test_odd_options_are_offered_by_their_labels(orchestrator, options):
    ask = ["ask_clarification", {"question": "Colour?", "clarification_type": "missing_info", "options": options}]
    signal = await dispatch(orchestrator, prompt=play({"calls": [ask]}))
    assert (signal.type.value, signal.payload["context"]["options"]) == ("CLARIFICATION", ["Red", "Blue"])


async def test_a_mistyped_skill_is_bad_input(caller, orchestrator):
    heard = await caller.ask("/deep-reserch bees")
    assert (heard.code, heard.text) == (400, "") and "`/deep-reserch` is not installed" in heard.error
    assert code_of(await dispatch(orchestrator, prompt="/deep-reserch bees")) == "BAD_INPUT"


@pytest.mark.parametrize("after_s", [0, 0.15])
async def test_a_first_prompt_that_was_stopped_at_once_is_not_answered_in_place_of_the_next(caller, after_s):
    stopped = await caller.ask("/detach @tokens 30 0.1")
    await asyncio.sleep(after_s)
    await caller.ask(f"/stop {stopped.handle}")
    assert (await caller.ask(f"/continue {stopped.conversation} @tokens 2")).answer == words(2)


@pytest.mark.parametrize("finish", ["END_TURN", "eos_token", "stopstop", "Finished"])
async def test_the_usual_finish_reasons_and_those_that_the_operator_accepts_are_whole(gateway, embed_host, finish):
    async with (await embed_host(gateway, accepted_finish_reasons="finished, done")).caller() as caller:
        assert (await caller.ask(play({"text": "Whole.", "finish": finish}))).answer == "Whole."


async def test_a_caller_reads_in_the_text_that_a_cut_message_is_withdrawn_unless_it_knows_retry(caller, served):
    def prompt():
        return f"{uuid.uuid4()} " + play({"lost": "Verdict: BUY.", "text": "Verdict: SELL."})

    async with Client.connect(nats_url=served.nats_url, owner=served.name) as client:
        stock, knowing, result = await asyncio.gather(
            caller.ask(prompt()), caller.ask(prompt(), retry=True), client.run(prompt(), on_event=lambda _: None)
        )
    assert stock.answer == f"Verdict: BUY.\n\n{MESSAGE_WITHDRAWN}\n\nVerdict: SELL."
    assert [stock.text[start:end] for start, end in stock.details("summary")[0]["answer"]] == ["Verdict: SELL."]
    assert (knowing.answer, "retry" in knowing.statuses) == ("Verdict: BUY.\n\nVerdict: SELL.", True)
    assert result.text == "Verdict: SELL."


async def test_tokens_that_a_provider_does_not_report_are_estimated_and_meet_the_budget(orchestrator):
    def looks(number):
        return {"calls": [["ls", {"description": "x", "path": f"/mnt/user-data/workspace/{number}"}]], "usage": False}

    short, long = [
        output_of(await dispatch(orchestrator, prompt=filler + play({"text": "Hi.", "usage": False})))["meta"]["usage"]
        for filler in ("", "word " * 4000)
    ]
    assert short["estimated_tokens"] == short["total_tokens"] > short["input_tokens"] > 0
    assert 4000 < long["input_tokens"] - short["input_tokens"] < 8000
    prompt, budget = play(*map(looks, range(8)), {"text": "Done.", "sleep": 30}), 2 * short["total_tokens"]
    failed = await dispatch(orchestrator, prompt=prompt, token_budget=budget)
    assert code_of(failed) == "BUDGET_EXCEEDED" and "estimated" in failed.payload["message"]
    assert (await Client.on(orchestrator).job(failed.payload["handle"]).partial()).usage.estimated_tokens > budget


async def test_a_question_at_which_deerflow_does_not_stop_is_in_the_result(caller, orchestrator):
    asks = ["ask_clarification", {"question": "Which Acme?", "clarification_type": "missing_info"}]
    prompt = play({"calls": [asks, LS], "text": "Let me see."}, {"text": "[12]"})
    heard = await caller.ask(prompt)
    assert heard.answer.endswith("without your reply: Which Acme?]") and "retry" not in heard.statuses
    assert (await caller.ask(f"/result {heard.handle}")).answer == heard.answer.removeprefix("Let me see.\n\n")
    result = await Client.on(orchestrator).run(prompt, output=list[int])
    assert (result.data, result.unanswered_questions) == ([12], ("Which Acme?",)) and "Which Acme?" in result.text
