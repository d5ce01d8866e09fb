"""Traffic recorded from real Gateways. The expected results are model-labelled."""

import asyncio
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cosmo_deerflow.errors import ModelFailed, RunCancelled, RunFailed
from cosmo_deerflow.model import questions
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Plan, Reasoning, Text, ToolResult
from tests.gateway.replay import follow, text_of
from tests.harness.processes import SHARED

STREAMS = sorted(SHARED.glob("gateway-recordings/*/*.sse"))
recordings = pytest.mark.parametrize("path", STREAMS, ids=lambda path: f"{path.parent.name}/{path.stem}")


async def replay(path, split=lambda data: [data]):
    recording = json.loads(path.with_suffix(".json").read_text())
    files = [path, *(path.with_name(join["file"]) for join in recording.get("joins", []))]
    connections = [split(file.read_bytes()) for file in files]
    return recording, *await follow(connections, recording["run"], recording.get("state"))


@recordings
async def test_a_recording_gives_its_expected_result(path):
    recording, events, result = await replay(path)
    expect, run = recording["expect"], recording["run"]
    # The labels join the model's tokens. We also set messages apart.
    spoken = "".join(e.delta.removeprefix(MESSAGE_SEPARATOR) if i else e.delta for i, e in enumerate(_texts(events)))
    unanswered = ("Which city?",) if "clarify-with-sibling" in str(path) else ()
    assert spoken == expect["streamed_text"] + (note := questions.unanswered_note(unanswered)).lstrip()

    seen = {
        "tools": [event.name for event in events if isinstance(event, ToolResult)],
        "reasoning": "".join(event.delta for event in events if isinstance(event, Reasoning)),
        "todos": next((event.steps for event in reversed(events) if isinstance(event, Plan)), None),
    }
    match expect["outcome"]:
        case "cancelled":
            assert isinstance(result, RunCancelled)
        case "error":
            assert isinstance(result, ModelFailed | RunFailed)
            assert expect["error"] in result.message and expect.get("error_name", "") in result.message
            assert "/srv/" not in result.message
        case "answer":
            if label := expect.get("incomplete"):  # the label's text may end in DeerFlow's notice
                assert label in result.incomplete and result.answer == expect["final_text"].partition("\n\n")[0]
            else:
                assert (result.answer, result.question, result.incomplete) == (expect["final_text"], None, None)
            assert text_of(events).endswith(result.answer + note) and result.unanswered == unanswered
            assert result.total_usage.total_tokens - result.total_usage.estimated_tokens == run["total_tokens"]
            seen |= {"artifacts": list(result.files)} | (
                {"usage": result.usage.as_json()} if run["total_tokens"] else {}
            )
        case _:
            seen |= {"question": result.question.question} | questions.structure(result.question)
    assert {key: seen[key] for key in expect if key in seen} == {key: expect[key] for key in expect if key in seen}


def _texts(events):
    return [event for event in events if isinstance(event, Text)]


@pytest.mark.slow
@recordings
@settings(max_examples=8)
@given(seed=st.integers(), most=st.sampled_from([3, 50, 2000]))
def test_it_does_not_matter_where_the_bytes_are_split(path, seed, most):
    def split(data):
        sizes, at, parts = random.Random(seed), 0, []
        while at < len(data):
            parts.append(data[at : (at := at + sizes.randint(1, most * (1 + len(data) // 20_000)))])
        return parts

    def digest(events, result):
        others = [event for event in events if not isinstance(event, Text | Reasoning)]
        return text_of(events), others, str(result)

    assert digest(*asyncio.run(replay(path, split))[1:]) == digest(*asyncio.run(replay(path))[1:])
