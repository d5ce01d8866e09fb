"""Streams that the recordings do not hold."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.errors import RunFailed, TooLarge
from cosmo_deerflow.gateway.scrub import scrub
from cosmo_deerflow.gateway.stream.sse import MAX_FRAME_BYTES, FrameReader
from cosmo_deerflow.gateway.stream.transcript import ThinkSplitter, visible
from cosmo_deerflow.model.events import Retry, Text, UsageUpdate
from tests.gateway.replay import END, ai, follow, frames, state_of, text_of, token, update

PATH = "/mnt/user-data/outputs/r.md"
PRESENT = {"id": "c1", "name": "present_files", "args": {"filepaths": [PATH]}}
PRESENTED = {"type": "tool", "id": "t1", "name": "present_files", "tool_call_id": "c1", "content": "ok"}
MESSAGES = [ai("One two ", "a", tool_calls=[PRESENT]), PRESENTED, ai("ha ha ", "b"), ai("The end.", "c")]
RUN = [
    *(token("One "), token("two "), update(MESSAGES[0]), update(PRESENTED, node="tools", artifacts=[PATH])),
    *(token("ha ", "b"), token("ha ", "b"), update(MESSAGES[2])),
    *(token("The ", "c"), token("end", "c"), token(".", "c"), update(MESSAGES[3])),
    ("updates", {"Last.after_agent": None}),
]


@given(lost=st.sets(st.integers(0, len(RUN) - 2)), one_read=st.booleans())
def test_whatever_frames_are_lost_the_text_and_files_are_exact(lost, one_read):
    reads = [*frames(*RUN, lost=lost), END]
    events, outcome = asyncio.run(follow([[b"".join(reads)] if one_read else reads], state=state_of(*MESSAGES)))
    assert text_of(events) == outcome.answer == "One two \n\nha ha \n\nThe end."
    assert outcome.files == (PATH,)
    assert Retry() not in events


@given(cut=st.integers(0, len(RUN)), again_from=st.integers(0, len(RUN)))
def test_frames_that_come_again_after_a_rejoin_count_once(cut, again_from):
    reads = frames(*RUN)
    events, _ = asyncio.run(follow([reads[:cut], [*reads[min(again_from, cut) :], END]]))
    assert text_of(events) == "One two \n\nha ha \n\nThe end."


def said(events):
    return [event for event in events if not isinstance(event, UsageUpdate)]


async def test_tokens_of_one_read_are_one_event():
    events, _ = await follow([[b"".join([*frames(token("ha"), token("ha"), update(ai("haha"))), END])]])
    assert said(events) == [Text("haha")]


async def test_a_rewritten_message_is_sent_again_after_retry():
    rewritten = update(ai("Right"), node="Guard.after_model")
    events, outcome = await follow([[*frames(token("Wrong"), update(ai("Wrong")), rewritten), END]])
    assert (said(events), outcome.answer) == ([Text("Wrong"), Retry(), Text("\n\nRight")], "Right")


async def test_hidden_messages_and_unknown_events_are_passed_over():
    hidden = {"additional_kwargs": {"hide_from_ui": True}}
    unknown = [("telemetry", [1]), ("updates", {"__interrupt__": [1]}), ("custom", "x"), ("custom", {"type": []})]
    stream = frames(*unknown, token("Hi", new=1), update(ai("Hi", new=1)), token("psst", "h", **hidden))
    events, outcome = await follow([[*stream, END]])
    assert (said(events), outcome.answer) == ([Text("Hi")], "Hi")


async def test_crlf_line_ends_read_as_lf():
    reads = [read.replace(b"\n", b"\r\n") for read in [*frames(update(ai("a\r\nb"))), END]]
    assert (await follow([reads]))[1].answer == "a\r\nb"


@pytest.mark.parametrize("status", ["success", "error"])
async def test_a_stream_cut_short_is_never_answered_with_the_previous_runs_answer(status):
    earlier = {"type": "human", "id": "h", "content": "old", "additional_kwargs": {"run_id": "old"}}
    state = {"values": {"messages": [earlier, ai("Old answer", "o")]}}
    _, error = await follow([frames(token("Half"))], {"status": status}, state)
    assert isinstance(error, RunFailed) and "cut short" in error.message


async def test_a_hidden_reminder_after_the_answer_does_not_hide_it():
    reminder = {"type": "human", "id": "x", "content": "date", "additional_kwargs": {"hide_from_ui": True}}
    later = {"type": "human", "id": "y", "content": "next", "additional_kwargs": {"run_id": "later"}}
    _, outcome = await follow([[]], state=state_of(ai("Ours"), reminder, later, ai("Theirs", "z")))
    assert outcome.answer == "Ours"


async def test_narration_before_a_crash_is_not_an_answer():
    _, error = await follow([frames(update(MESSAGES[0]))], {"status": "error"}, state_of(*MESSAGES[:2]))
    assert isinstance(error, RunFailed) and "restarted" in error.message


@pytest.mark.parametrize("data", [{"name": "Boom", "message": "it broke"}, "it broke", {"message": ["it broke"]}])
async def test_an_error_event_of_any_shape_fails_a_whole_answer(data):
    _, error = await follow([[*frames(update(ai("Whole")), ("error", data)), END]])
    assert isinstance(error, RunFailed) and "it broke" in error.message


def test_a_frame_past_the_limit_is_refused():
    reader = FrameReader()
    with pytest.raises(TooLarge):
        for _ in range((MAX_FRAME_BYTES >> 20) + 1):
            reader.feed(b"x" * (1 << 20))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<think>a</think>b<think>c</think>d", "b<think>c</think>d"),
        ("<thinking>a</think></thinking>b", "b"),
        ("R1 reasons between <think> and </think> tags.",) * 2,
        ("1 < 2 <thin", "1 < 2 <thin"),
        ("<think>never closed", "<think>never closed"),
        ("Use <think> to begin", "Use <think> to begin"),
        ("Write `<think>x</think>` so", "Write `<think>x</think>` so"),
        ("\n<mm:think>x</mm:think>\n\nSo", "So"),
    ],
)
def test_only_reasoning_is_taken_out_of_the_text(text, shown):
    assert visible(text) == shown


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "<th", "ink>", "</", "`", "``", "a", " "])))
def test_inline_reasoning_splits_the_same_token_by_token(tokens):
    splitter = ThinkSplitter()
    by_character = "".join(splitter.feed(character)[0] for character in "".join(tokens))
    assert visible("".join(tokens)).startswith(by_character)
    assert by_character == ThinkSplitter().feed("".join(tokens))[0]


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (
            "Error code: 401 - Incorrect API key provided: sk-abc***xyz",
            "Error code: 401 - Incorrect API key provided: [secret]",
        ),
        ("No such file: '/srv/deer/home/x.md'", "No such file: '[path]'"),
        ("cannot read /mnt/user-data/uploads/a.txt", "cannot read /mnt/user-data/uploads/a.txt"),
        ("POST https://u:p@llm.example/v1/chat?key=abc failed", "POST https://llm.example/v1/chat failed"),
        ("sent Bearer abcdefgh1234\n\x1b[2J", "sent Bearer [secret] [2J"),
    ],
)
def test_errors_lose_their_secrets_and_server_paths(text, clean):
    assert scrub(text) == clean
