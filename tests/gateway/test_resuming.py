"""Runs that a crash orphaned, and what runs cost."""

import httpx
import pytest

from cosmo_deerflow.errors import RunCancelled, RunFailed, Unreachable
from cosmo_deerflow.gateway.follow import RunOrphaned
from cosmo_deerflow.model.events import Retry, Text, ToolCall, ToolResult, UsageUpdate
from tests.gateway.replay import (
    END,
    Replay,
    ai,
    call,
    follow,
    frames,
    result,
    state_of,
    stream_of,
    text_of,
    texts_and_retries,
    token,
    update,
    used,
)

LS, TASK = call("ls", "c1", path="."), call("task", "t1", prompt="go")
OPEN = call("write_todos", "c2", todos=[{"content": "Write", "status": "in_progress"}])
LOOKED = [ai("Looking.", tool_calls=[LS], usage_metadata=used(100)), result(LS)]
BEGUN = [ai("", tool_calls=[OPEN]), result(OPEN), ai("I will now begin.", "b")]
ERROR = {"status": "error"}
ORPHAN = ERROR | {"stop_reason": "orphan_recovered"}


def totals(events):
    return [event.usage.total_tokens for event in events if isinstance(event, UsageUpdate)]


@pytest.mark.parametrize("run", [ERROR, ORPHAN], ids=["2.0", "2.1"])
@pytest.mark.parametrize("state", [None, state_of(), state_of(*LOOKED), state_of(*BEGUN)], ids=range(4))
async def test_a_run_that_a_crash_left_unfinished_is_an_orphan(run, state):
    _, error = await follow([], run, state, restarted=True)
    assert isinstance(error, RunOrphaned) and (error.code, error.recoverable) == ("RUN_FAILED", True)


@pytest.mark.parametrize(
    ("run", "keywords", "kind"),
    [
        ({"status": "interrupted"}, {"restarted": True}, RunCancelled),
        (ERROR | {"stop_reason": None}, {"restarted": True}, RunFailed),
        (ERROR, {}, RunFailed),
        (ERROR, {"restarted": True, "journal": [{"event_type": "run.error", "content": "boom"}]}, RunFailed),
    ],
    ids=["stopped", "2.1-failed", "2.0-not-restarted", "2.0-failed"],
)
async def test_no_other_failure_is_an_orphan(run, keywords, kind):
    assert type((await follow([], run, state_of(*LOOKED), **keywords))[1]) is kind


async def test_messages_that_no_checkpoint_reached_are_not_part_of_the_resumed_answer():
    replay = Replay([frames(update(ai("One", "x")), update(ai("Two", "y")))], ORPHAN, state_of(), restarted=True)
    assert isinstance(await replay.result(), RunOrphaned)
    replay.run, replay.connections = {"run_id": "r2", "status": "success"}, [stream_of(ai("Whole."))]
    await replay.follower.continue_in("r2")
    assert (await replay.result()).answer == "Whole."


@pytest.mark.parametrize("run", [ERROR, ORPHAN], ids=["2.0", "2.1"])
async def test_an_answer_that_was_stored_whole_before_a_crash_is_not_paid_for_again(run):
    _, outcome = await follow([], run, state_of(*LOOKED, ai("Found.", "b")), restarted=True)
    assert outcome.answer == "Found."


@pytest.mark.parametrize("unstored", [token("Fou", "x"), update(ai("Fou", "x"))], ids=["half", "whole"])
@pytest.mark.parametrize("is_ahead", [False, True], ids=["state-as-left", "state-moved-on"])
async def test_a_resumed_run_gives_the_turns_answer_and_nothing_twice(unstored, is_ahead):
    cut = frames(update(LOOKED[0]), update(LOOKED[1], node="tools"), unstored)
    replay = Replay([cut], ORPHAN, state_of(*LOOKED), restarted=True)
    assert isinstance(await replay.result(), RunOrphaned)
    usage = replay.follower.usage
    assert (replay.follower.so_far().answer, usage.total_tokens - usage.estimated_tokens) == ("Fou", 100)

    found = ai("Found.", "b", usage_metadata=used(30))
    replay.run, replay.state = {"run_id": "r2", "status": "success"}, state_of(*LOOKED, *[found] * is_ahead)
    replay.connections = [[*frames(token("Found.", "b"), update(found)), END]]
    await replay.follower.continue_in("r2")
    outcome = await replay.result()
    assert (outcome.answer, outcome.usage.total_tokens, outcome.total_usage.total_tokens) == ("Found.", 30, 30)
    assert texts_and_retries(replay.events) == [Text("Looking."), Text("\n\nFou"), Retry(), Text("\n\nFound.")]
    assert [type(e) for e in replay.events if isinstance(e, ToolCall | ToolResult)] == [ToolCall, ToolResult]


async def test_a_resuming_run_that_is_collected_later_counts_only_its_own_tokens():
    state = state_of(*LOOKED, ai("Found.", "b", usage_metadata=used(30)))
    _, outcome = await follow([], {"run_id": "r2", "total_tokens": 35}, state)
    assert (outcome.answer, outcome.usage.total_tokens, outcome.total_usage.total_tokens) == ("Found.", 30, 35)


async def test_following_goes_on_where_it_was_after_the_gateway_was_unreachable(monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", ())
    monkeypatch.setattr("cosmo_deerflow.gateway.follow.LONGEST_WAIT_S", 0.01)
    reads = [*frames(token("One "), token("two"), update(ai("One two"))), END]

    class Away(Replay):
        is_down = True

        def answer(self, request):
            return httpx.Response(502) if self.is_down and request.method == "GET" else super().answer(request)

    replay = Away([reads[:2], reads])
    assert isinstance(await replay.result(), Unreachable)
    replay.is_down = False
    assert (await replay.follower.follow()).answer == text_of(replay.events) == "One two"


@pytest.mark.parametrize("failures", range(1, 8))
async def test_a_gateway_that_is_back_at_any_moment_gives_the_orphan_and_not_its_409(monkeypatch, failures):
    monkeypatch.setattr("cosmo_deerflow.gateway.http.RETRY_DELAYS_S", ())
    monkeypatch.setattr("cosmo_deerflow.gateway.follow.LONGEST_WAIT_S", 0.02)
    outage = [httpx.Response(502) for _ in range(failures)]

    class Restarting(Replay):
        def answer(self, request):
            return outage.pop() if outage else super().answer(request)

    replay = Restarting([], ORPHAN, state_of(*LOOKED), restarted=True)
    with pytest.raises(RunOrphaned):
        while True:
            try:
                await replay.follower.follow()
            except Unreachable:
                assert not replay.gateway.http.reachable


async def test_a_stopped_runs_text_files_and_tokens_can_be_salvaged():
    state = state_of(*LOOKED, artifacts=["/mnt/user-data/outputs/r.md"])
    replay = Replay([], {"status": "interrupted"}, state)
    assert isinstance(await replay.result(), RunCancelled)
    saved = await replay.follower.salvage()
    assert (saved.answer, len(saved.files), saved.total_usage.total_tokens, replay.events) == ("Looking.", 1, 100, [])


async def test_the_total_is_told_before_the_calls_that_would_spend_more():
    events, _ = await follow([stream_of(*LOOKED, ai("Found.", "b", usage_metadata=used(30)))])
    kinds = [type(event) for event in events if not isinstance(event, Text)]
    assert (kinds, totals(events)) == ([UsageUpdate, ToolCall, ToolResult, UsageUpdate], [100, 130])


@pytest.mark.parametrize("is_cumulative", [False, True], ids=["2.0", "2.1"])
async def test_subagents_tokens_count_as_they_are_spent_and_once(is_cumulative):
    def step(number):
        event = {"type": "task_running", "task_id": "t1", "message": ai("", f"s{number}", usage_metadata=used(10))}
        return "custom", event | ({"usage": used(10 * number)} if is_cumulative else {})

    first, last = ai("", tool_calls=[TASK], usage_metadata=used(100)), ai("Done.", "b", usage_metadata=used(30))
    done = "custom", {"type": "task_completed", "task_id": "t1", "usage": used(20)}
    rewritten = update(first | {"usage_metadata": used(120)}, last, node="TokenUsage.after_model")
    events, outcome = await follow([[*frames(update(first), step(1), step(2), done, update(last), rewritten), END]])
    assert totals(events) == [100, 110, 120, 150]
    assert (outcome.usage.total_tokens, outcome.total_usage.total_tokens) == (130, 150)


TITLED = update(node="Title.after_model", title="Bees")
TITLE_TOKEN = "messages", [token("Bees", "t", usage_metadata=used(5))[1][0], {"langgraph_node": "Title.after_model"}]
CLOSED = "updates", {"Memory.after_agent": None}


@pytest.mark.parametrize(
    ("others", "total"),
    [
        ([CLOSED], 30),
        ([TITLE_TOKEN, TITLED, CLOSED], 35),
        ([TITLED, CLOSED], 99),
        ([update(node="Summary.before_model"), CLOSED], 99),
        ([update(node="tools"), CLOSED], 99),
        ([], 99),
    ],
    ids=["plain", "title-streamed", "title-unseen", "summarized", "tools", "not-closed"],
)
async def test_the_gateway_is_asked_for_the_total_unless_the_stream_showed_every_model_call(others, total):
    stream = [*frames(update(ai("Whole.", usage_metadata=used(30))), *others), END]
    assert (await follow([stream], {"total_tokens": 99}))[1].total_usage.total_tokens == total
