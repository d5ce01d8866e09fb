"""What a run's messages add up to, from its stream and from the state alike."""

import pytest

from cosmo_deerflow.errors import BadInput
from cosmo_deerflow.model.events import Reasoning
from tests.gateway.replay import END, ai, call, follow, frames, result, state_of, stream_of, text_of, token, update

LS, TODOS = call("ls", "c1", path="."), call("write_todos", "c2", todos=[])
PRESENT = call("present_files", "c3", filepaths=["/mnt/user-data/outputs/r.md"])
FORCED = "[FORCED STOP] Repeated tool calls exceeded the safety limit. Producing final answer with results so far."
MODELS = {"response_metadata": {"finish_reason": "stop"}}


@pytest.fixture(params=["live", "stored"])
def outcome_of(request):
    async def outcome(*messages, **keywords):
        if request.param == "live":
            return (await follow([stream_of(*messages)], **keywords))[1]
        return (await follow([], state=state_of(*messages), **keywords))[1]

    return outcome


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"finish_reason": "length"}, "output limit"),
        ({"finish_reason": "lengthlength"}, "output limit"),
        ({"finish_reason": "content_filter"}, "content filter"),
        ({"finish_reason": "error"}, "fault at the model's provider"),
        ({"finish_reason": "tool_calls"}, "malformed tool call"),
        ({"stop_reason": "max_tokens"}, "output limit"),
        ({"stop_reason": "model_context_window_exceeded"}, "output limit"),
        ({"stop_reason": "refusal"}, "refused"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "output limit"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "content filter"),
        ({"status": "incomplete"}, "fault at the model's provider"),
        ({"finish_reason": "MAX_TOKENS"}, "output limit"),
        ({"finish_reason": "SAFETY"}, "content filter"),
        ({"finish_reason": "RECITATION"}, "content filter"),
        ({"finish_reason": "MALFORMED_FUNCTION_CALL"}, "malformed tool call"),
        ({"done_reason": "length"}, "output limit"),
    ],
    ids=str,
)
async def test_a_providers_mark_makes_the_answer_incomplete_and_keeps_its_text(outcome_of, metadata, cause):
    outcome = await outcome_of(ai([{"type": "text", "text": "First, the"}], response_metadata=metadata))
    assert cause in outcome.incomplete and outcome.answer == "First, the"


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"finish_reason": None},
        {"finish_reason": "stop"},
        {"finish_reason": "STOP", "safety_ratings": []},
        {"stop_reason": "end_turn"},
        {"stop_reason": "stop_sequence"},
        {"status": "completed", "incomplete_details": None},
    ],
    ids=str,
)
async def test_an_ordinary_or_missing_reason_is_a_whole_answer(outcome_of, metadata):
    outcome = await outcome_of(ai("Whole.", response_metadata=metadata, additional_kwargs={"refusal": None}))
    assert (outcome.answer, outcome.incomplete) == ("Whole.", None)


@pytest.mark.parametrize(
    ("messages", "cause", "text"),
    [
        ([ai("")], "no answer", ""),
        ([ai(" \n")], "no answer", ""),
        ([ai("<think>hm</think>")], "no answer", ""),
        ([ai([{"type": "refusal", "refusal": "I cannot."}])], "refused to answer: I cannot.", ""),
        ([ai("", additional_kwargs={"refusal": "I cannot."})], "refused to answer: I cannot.", ""),
        ([ai("Let me look.", invalid_tool_calls=[{"name": "ls", "args": "{"}])], "malformed", "Let me look."),
        ([ai("Let me look.", tool_calls=[LS])], "on a tool call", "Let me look."),
        ([ai("I will begin."), ai("", "b", tool_calls=[LS]), result(LS), ai("", "c")], "no answer", "I will begin."),
        ([ai("REP", response_metadata={"finish_reason": "length"}), ai("Done.", "b")], "output limit", "REP\n\nDone."),
    ],
)
async def test_a_missing_answer_is_incomplete(outcome_of, messages, cause, text):
    outcome = await outcome_of(*messages)
    assert cause in outcome.incomplete and outcome.answer == text


@pytest.mark.parametrize(
    ("messages", "answer"),
    [
        ([ai("Looking.", tool_calls=[LS]), result(LS), ai("Found.", "b")], "Found."),
        ([ai("REPORT"), ai("", "b", tool_calls=[TODOS]), result(TODOS), ai("Done.", "c")], "REPORT\n\nDone."),
        ([ai("REPORT", tool_calls=[TODOS]), result(TODOS), ai("Done.", "b")], "REPORT\n\nDone."),
        ([ai("REPORT", tool_calls=[PRESENT]), result(PRESENT), ai("", "b")], "REPORT"),
        ([ai("REPORT"), ai("Checking.", "b", tool_calls=[LS]), result(LS), ai("Done.", "c")], "REPORT\n\nDone."),
        ([ai("Plan.", tool_calls=[TODOS]), result(TODOS), ai("", "b", tool_calls=[LS]), ai("Done.", "c")], "Done."),
        ([ai("Both.", tool_calls=[TODOS, LS]), result(TODOS), result(LS), ai("Done.", "b")], "Done."),
        ([ai("", tool_calls=[LS], response_metadata={"finish_reason": "length"}), ai("Done.", "b")], "Done."),
    ],
)
async def test_the_answer_is_all_that_the_model_said_to_the_caller(outcome_of, messages, answer):
    outcome = await outcome_of(*messages)
    assert (outcome.answer, outcome.incomplete) == (answer, None)


@pytest.mark.parametrize(
    ("notice", "cause"),
    [(FORCED, "loop guard"), ("[TOKEN BUDGET EXCEEDED] It was.", "token budget"), ("A new guard's words", "withdrew")],
)
async def test_a_guards_notice_is_a_cause_and_not_text(notice, cause):
    stopped = ai(f"Again.\n\n{notice}")
    rewrites = [update(stopped, node=f"{name}.after_model") for name in ("Guard", "TokenUsage")]
    events, outcome = await follow([[*frames(update(ai("Again.", tool_calls=[LS])), *rewrites), END]])
    assert cause in outcome.incomplete and text_of(events) == outcome.answer == "Again."


@pytest.mark.parametrize("is_written_again", [False, True])
async def test_a_presented_file_whose_last_write_was_cut_is_incomplete(is_written_again):
    write = [call("write_file", "w", path="/mnt/user-data/outputs/r.md", content="The causes are")]
    cut = ai("", tool_calls=write, response_metadata={"finish_reason": "length"})
    again = [ai("", "b", tool_calls=write)] * is_written_again
    state = state_of(cut, *again, ai("", "c", tool_calls=[PRESENT]), result(PRESENT), ai("Done.", "d"))
    cause = (await follow([], state=state))[1].incomplete
    assert cause is None if is_written_again else "output limit" in cause and "'r.md'" in cause


async def test_a_reply_that_the_output_limit_emptied_is_incomplete_though_2_1_calls_it_a_failure(outcome_of):
    marks = {"response_metadata": {"finish_reason": "length"}, "additional_kwargs": {"deerflow_error_fallback": True}}
    outcome = await outcome_of(ai("The model returned no final response.", **marks), run={"status": "error"})
    assert "output limit" in outcome.incomplete and outcome.answer == ""


def journal_of(message):
    return [{"event_type": "llm.ai.response", "content": message}]


@pytest.mark.parametrize(
    ("earlier", "keywords", "is_stopped"),
    [
        (0, {"run": {"stop_reason": "loop_capped"}}, True),
        (4, {"run": {"stop_reason": None}}, False),
        (0, {"journal": journal_of(ai("Again.", tool_calls=[LS]))}, True),
        (4, {"journal": journal_of(ai("Again."))}, False),
        (4, {}, True),
        (0, {}, False),
    ],
    ids=["2.1", "2.1-quoted", "2.0", "2.0-quoted", "2.0-restarted", "2.0-restarted-quoted"],
)
async def test_a_stored_notice_counts_only_with_other_evidence(earlier, keywords, is_stopped):
    loop = [ai("", f"m{number}", tool_calls=[LS]) for number in range(earlier)]
    _, outcome = await follow([], state=state_of(*loop, ai(f"Again.\n\n{FORCED}")), **keywords)
    assert outcome.answer == ("Again." if is_stopped else f"Again.\n\n{FORCED}")
    assert "loop guard" in outcome.incomplete if is_stopped else outcome.incomplete is None


async def test_a_notice_that_was_read_from_the_state_mid_run_is_still_a_cause():
    stream = [*frames(token("x"), update(ai("Again.", tool_calls=[LS])), lost={0}), END]
    _, outcome = await follow([stream], {"stop_reason": "loop_capped"}, state_of(ai(f"Again.\n\n{FORCED}")))
    assert outcome.answer == "Again." and "loop guard" in outcome.incomplete


@pytest.mark.parametrize(
    "text",
    [FORCED, f"It says:\n\n{FORCED}", "The model provider stopped this response with", "Skill `/x` is not installed."],
)
async def test_text_that_quotes_a_notice_is_an_ordinary_answer(outcome_of, text):
    outcome = await outcome_of(ai(text, **MODELS))
    assert (outcome.answer, outcome.incomplete) == (text, None)


async def test_a_limit_that_a_later_deerflow_adds_is_named(outcome_of):
    assert "time_capped" in (await outcome_of(ai("So far"), run={"stop_reason": "time_capped"})).incomplete


async def test_a_skill_that_is_not_installed_is_bad_input_and_sends_no_text():
    refusal = ai("Skill `/reserch` is not installed.")
    events, error = await follow([[*frames(token(refusal["content"], type="ai"), update(refusal)), END]])
    assert isinstance(error, BadInput) and "`/reserch` is not installed" in error.message and not events


@pytest.mark.parametrize(
    "block",
    [
        {"type": "thinking", "thinking": "hm"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "text", "text": "hm", "thought": True},
    ],
    ids=["anthropic", "responses", "gemini"],
)
async def test_what_a_provider_marks_as_reasoning_is_not_text(block):
    text = {"type": "text", "text": "So."}
    events, outcome = await follow([[*frames(token([block]), token([text]), update(ai([block, text]))), END]])
    assert (events[0], text_of(events), outcome.answer) == (Reasoning("hm"), "So.", "So.")


async def test_tokens_that_langchain_joined_onto_geminis_first_chunk_are_sent_once():
    joined = [{"type": "thinking", "thinking": "hm"}, "Hello world"]
    events, _ = await follow([[*frames(token(joined), token("Hello "), token("world"), update(ai(joined))), END]])
    assert text_of(events) == "Hello world"


async def test_a_think_block_that_never_closes_is_text_after_all():
    events, outcome = await follow(
        [[*frames(token("<think> is"), token(" a tag"), update(ai("<think> is a tag"))), END]]
    )
    assert text_of(events) == outcome.answer == "<think> is a tag"


@pytest.mark.parametrize(
    "options",
    [
        ["Red", "Blue", "Red", " ", None],
        '["Red", "Blue"]',
        [{"label": "Red", "description": "warm"}, {"label": "Blue", "value": "b"}],
        [{"value": "Red"}, {"title": "Blue"}],
        {"item": ["Red", "Blue"]},
        {"options": {"item": [{"label": "Red"}, {"label": "Blue"}]}},
        [["Red", "Blue"]],
        ["{'label': 'Red', 'description': 'warm'}", '{"label": "Blue"}'],
    ],
    ids=str,
)
async def test_options_of_any_shape_give_their_labels(outcome_of, options):
    asks = call("ask_clarification", question="Colour?", options=options)
    outcome = await outcome_of(ai("", tool_calls=[asks]), result(asks, "Colour?"))
    assert (outcome.question.options, outcome.incomplete) == (("Red", "Blue"), None)


async def test_options_that_look_like_data_stay_as_they_are(outcome_of):
    asks = call("ask_clarification", question="Range?", options=["[0, 1]", "{a}", 7, "{}"])
    outcome = await outcome_of(ai("", tool_calls=[asks]), result(asks, "Range?"))
    assert outcome.question.options == ("[0, 1]", "{a}", "7", "{}")


async def test_a_question_that_the_output_limit_cut_is_not_asked(outcome_of):
    asks = call("ask_clarification", question="Shall I del")
    cut = ai("", tool_calls=[asks], response_metadata={"finish_reason": "length"})
    outcome = await outcome_of(cut, result(asks, "Shall I del"))
    assert outcome.question is None and "output limit" in outcome.incomplete


async def test_browser_frames_are_not_presented_files():
    paths = ["/mnt/user-data/outputs/.browser-frames/1.jpg", "/mnt/user-data/outputs/r.md"]
    _, live = await follow([[*frames(update(node="tools", artifacts=paths), update(ai("Done."))), END]])
    _, stored = await follow([], state=state_of(ai("Done."), artifacts=paths))
    assert live.files == stored.files == (paths[1],)
