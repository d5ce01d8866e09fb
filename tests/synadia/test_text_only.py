"""A caller that can send only text, and sees only text: the SDK's AgentTools."""

import asyncio
import uuid

import nats
import pytest
from synadia_ai.agents import Agents, AgentTools

from tests.jobs.conftest import ENDLESS, STALLED, note, play
from tests.team.asking import eventually, new_word


class Colleague:
    """Another agent, as its model sees ours."""

    def __init__(self, tools, agent):
        self.tools, self.agent = tools, agent

    async def sends(self, prompt):
        return await self.tools.execute("prompt_agent", {"address": self.agent["address"], "prompt": prompt})

    async def reads(self, prompt):
        result = await self.sends(prompt)
        assert result.get("state") == "completed", result
        return result["reply"]

    async def sees_a_call(self, handle):
        async def has_one():
            return "(ok)" in await self.reads(f"/status {handle}")

        await eventually(has_one)


@pytest.fixture
async def colleague(served):
    async with await nats.connect(served.nats_url) as nc:
        tools = AgentTools(agents := Agents(nc=nc), discover_timeout=0.3)
        found = (await tools.execute("discover_agents"))["agents"]
        yield Colleague(tools, next(agent for agent in found if served.name in agent["address"]))
        await tools.aclose()
        await agents.close()


async def test_the_description_teaches_how_to_run_a_long_job_and_that_works(colleague):
    taught = colleague.agent["description"]
    assert all(usage in taught for usage in ("/detach PROMPT", "/result HANDLE", "/stop HANDLE", "/continue HANDLE"))
    handle = await colleague.reads(f"/detach {(word := new_word())}")
    assert word in await colleague.reads(f"/result {handle}")
    second = await colleague.reads(f"/detach /continue {handle} @sleep 30")
    assert "stopped" in await colleague.reads(f"/stop {second}")
    assert word in await colleague.reads(f"/continue {second} @history")


async def test_a_random_uuid_begins_a_conversation_and_goes_on_with_it(colleague):
    name, word = str(uuid.uuid4()), new_word()
    await colleague.reads(f"/continue {name} {word}")
    assert word in await colleague.reads(f"/continue {name.upper()} @history")
    assert word in await colleague.reads(f"/continue {name} /transcript")
    assert word not in await colleague.reads(f"/continue {uuid.uuid4()} @history")
    for guessable in "00000000-0000-4000-8000-000000000000", "123e4567-e89b-12d3-a456-426614174000", "mine":
        assert (await colleague.sends(f"/continue {guessable} hi"))["state"] == "failed"


async def test_final_gives_the_answer_alone(colleague):
    prompt = play(note(1, text="Let me look."), {"text": "The report."})
    assert (await colleague.reads(prompt)).startswith("Let me look.")
    assert await colleague.reads(f"/final {prompt}") == "The report."


async def test_a_job_is_steered_read_and_deleted_by_text(colleague, gateway):
    handle, words = await colleague.reads(f"/detach {play(note(1), STALLED)}"), new_word()
    await colleague.sees_a_call(handle)
    waiting = asyncio.create_task(colleague.reads(f"/final /result {handle}"))
    assert f"/result {handle}" in await colleague.reads(f"/steer {handle} {words}\nand more")
    assert (await waiting, gateway.model_calls(f"{words}\nand more")) == ("The report.", 1)
    assert "409" in (await colleague.sends(f"/steer {handle} late"))["error"]
    assert words in await colleague.reads(f"/transcript {handle}")
    assert "erased" in await colleague.reads(f"/delete {handle}")
    assert "404" in (await colleague.sends(f"/status {handle}"))["error"]


async def test_the_text_says_why_a_report_is_early(colleague):
    handle = await colleague.reads(f"/detach {ENDLESS}")
    await colleague.sees_a_call(handle)
    await colleague.reads(f"/finish {handle}")
    for prompt, reason in (f"/result {handle}", "asked"), (f"/budget 700 /wrap-up {ENDLESS}", "budget"):
        text = await colleague.reads(prompt)
        assert text.startswith("The report.") and f"stop_reason: {reason}" in text


@pytest.mark.parametrize("text", ["/steer", "/steer h1_x", "/finish a b", "/status", "/list colour=red", "/final"])
async def test_a_command_that_is_cut_short_gets_its_usage(colleague, text):
    assert f"Usage: {text.split()[0]}" in (await colleague.sends(text))["error"]
