"""DeerFlowAxon behind cosmonapse's stock Receptors. The HTTP ones are served on loopback."""

import asyncio
import json
import secrets
import socket
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from cosmonapse import ApiReceptor, ChatReceptor, CliReceptor, Dendrite, connect_synapse

from cosmo_deerflow import DeerFlowAxon
from tests.harness.callers import unwrapped


@pytest.fixture
async def front(gateway, dev_synapse):
    """An orchestrator with DeerFlow on its Synapse, in a namespace of its own: a Gateway keeps named sessions."""
    synapse, namespace = await connect_synapse(dev_synapse), f"t{secrets.token_hex(4)}"
    worker = Dendrite(synapse=synapse, namespace=namespace, role="worker")
    worker.attach_axon(DeerFlowAxon(**gateway.settings))
    async with worker, Dendrite(synapse=synapse, namespace=namespace, heartbeat_s=0) as orchestrator:
        yield orchestrator
    await synapse.close()


@asynccontextmanager
async def serving(receptor):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(receptor.app(), log_config=None, ws="none"))
        running = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=90) as http:
                yield http
        finally:
            server.should_exit = True
            await running


def user_turns(history):
    """What `@history` lists, without the reminder that DeerFlow 2.0 adds as a turn."""
    return [turn for turn in unwrapped(history).removeprefix("HISTORY: ").split(" | ") if "<system-" not in turn]


def events_in(response):
    frames = (frame.partition("\ndata: ") for frame in response.text.split("\n\n") if frame)
    return {event.removeprefix("event: "): json.loads(data) for event, _, data in frames}


@pytest.fixture(params=["wait", "stream"])
async def say(front, request):
    async with serving(ChatReceptor(dendrite=front, neuron="deerflow")) as http:

        async def say(message, **session):
            response = await http.post("/chat", json={"message": message, "mode": request.param, **session})
            assert response.status_code == 200, response.text
            return unwrapped(
                response.json()["reply"] if request.param == "wait" else events_in(response)["reply"]["text"]
            )

        yield say


async def test_in_a_named_chat_session_the_next_turn_answers_the_question(say):
    question = await say("@options", session="ada")
    assert "Which database?" in question and "2. SQLite" in question and "{" not in question
    assert user_turns(await say("@history", session="bob")) == ["@history"]
    assert await say("2", session="ada") == "echo: SQLite"
    assert user_turns(await say("@history", session="ada")) == ["@options", "SQLite", "@history"]


async def test_in_the_default_chat_session_the_answer_follows_the_replayed_history(say):
    question = await say("@ask")
    assert question.endswith("Which city?") and "{" not in question
    assert await say("Oslo") == "echo: Oslo"
    assert user_turns(await say("@history")) == ["@ask", "Oslo", "@history"]


async def test_an_api_caller_answers_with_the_conversation_in_the_questions_context(front):
    async with serving(ApiReceptor(dendrite=front, neuron="deerflow")) as http:
        asked = (await http.post("/dispatch", json={"input": "@options"})).json()
        assert (asked["question"], asked["context"]["options"]) == ("Which database?", ["PostgreSQL", "SQLite"])
        answer = {"prompt": "2", "conversation": asked["context"]["conversation"]}
        events = events_in(await http.post("/dispatch", json={"input": answer, "mode": "stream"}))
        assert unwrapped(events["agent_output"]["payload"]["output"]["response"]) == "echo: SQLite"


async def test_a_model_failure_is_an_http_error_that_names_its_cause(front):
    async with serving(ApiReceptor(dendrite=front, neuron="deerflow")) as http:
        response = await http.post("/dispatch", json={"input": "@fail 401"})
    assert response.status_code == 500 and "401" in response.json()["detail"]


async def test_a_cli_caller_answers_with_the_conversation_in_the_questions_context(front, capsys):
    receptor = CliReceptor(dendrite=front, neuron="deerflow")

    @receptor.command()
    def ask(prompt, conversation=""):
        return {"prompt": prompt, "conversation": conversation or None}

    assert await receptor.run(["ask", "@ask"]) == 0
    asked = json.loads(capsys.readouterr().out)
    assert asked["question"] == "Which city?"
    assert await receptor.run(["ask", "@history", "--conversation", asked["context"]["conversation"]]) == 0
    assert user_turns(json.loads(capsys.readouterr().out)["response"]) == ["@ask", "@history"]
