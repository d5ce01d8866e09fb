"""What a call gives, as any MCP client sees it."""

import asyncio
import json
import re

import pytest
from cosmonapse import Axon, InMemoryEngram, new_trace_id, recalled_signal
from nats.errors import NoRespondersError

from cosmo_deerflow import DeerFlowNeuron, SynadiaAxon, SynadiaDendrite, SynadiaNeuron
from cosmo_deerflow.model.tool_calls import marked
from cosmo_deerflow.synapse import liveness
from cosmo_deerflow.tools import toolbox
from cosmo_deerflow.tools.text import MAX_RESULT_CHARS, output_text
from tests.harness.callers import until


def id_in(question):
    return re.search(r'question_id "(\w+)"', question)[1]


async def test_each_kind_of_target_answers(server):
    assert json.loads(await server.text("pricing", company="Acme")) == {"company": "Acme", "price": 42}
    assert await server.text("helper", prompt="sums") == "helped with sums"
    assert await server.text("legal", prompt="Acme") == "cleared Acme"
    assert await server.text("add", a=1, b=2) == '{"sum": 3}'
    for query in ("anvils", {"text": "anvils"}):
        [hit] = json.loads(await server.text("notes", query=query))["hits"]
        assert hit["entry"]["content"] == "Acme sells anvils"


async def test_an_agent_with_a_schema_gets_its_arguments_as_json(serve, team):
    server = await serve(tools={"legal": team.tools["legal"] | {"input_schema": {}}})
    assert await server.text("legal", firm="Müller", n=2) == 'cleared {"firm": "Müller", "n": 2}'


@pytest.mark.parametrize("tool", ["helper", "legal"])
async def test_text_files_come_as_text_and_others_are_named(server, tool):
    assert await server.text(tool, prompt="files") == (
        "see files\n\n[The file notes.md:]\n# Größe\n\n\n[The file wide.txt:]\nwide\n\n"
        "[The file logo.png (6 bytes) is not text, and cannot be shown.]"
    )


def test_nothing_of_an_output_is_dropped_unseen():
    assert output_text({"response": "a", "score": 1, "meta": {"model": "m"}}) == 'a\n\n{"score": 1}'
    assert output_text({"meta": {"n": 1}, "attachments": [1]}) == '{"attachments": [1], "meta": {"n": 1}}'
    assert output_text("x" * (MAX_RESULT_CHARS + 1)).startswith("[Cut: ")
    assert output_text({"response": ""}) == "The call succeeded, and returned nothing."


async def test_each_failure_is_an_error_that_names_its_cause(server, team, monkeypatch):
    monkeypatch.setattr(liveness, "ABSENT_S", 1)
    failures = [
        ("no_neuron", {"prompt": "x"}, "'nobody' is absent"),
        ("no_agent", {"prompt": "x"}, "No Synadia agent answers at nobody."),
        ("no_effector", {}, "No answer from the effector nothing in 0.2 s"),
        ("no_engram", {"query": "x"}, "No answer from the engram nothing in 0.2 s"),
        ("helper", {"prompt": "fail"}, "out of coffee"),
        ("divide", {"a": 1, "b": 0}, "division by zero"),
        ("pricing", {"company": 5}, 'at $.company: 5 is not of type "string"'),
        ("helper", {"promt": "x"}, '"prompt" is a required property'),
        ("add", {"a": "x" * 2_000_000}, "larger than"),
        ("pricing", {"company": "x" * 2_000_000}, "larger than"),
        ("legal", {"prompt": "x" * 2_000_000}, "BAD_INPUT"),
        ("maths", {}, "There is no tool 'maths'"),
    ]
    errors = await asyncio.gather(*(server.error(name, **arguments) for name, arguments, _ in failures))
    assert [(cause, error) for (*_, cause), error in zip(failures, errors, strict=True) if cause not in error] == []
    assert team.inputs == [{"prompt": "fail"}]


async def test_an_engrams_refusal_is_not_taken_for_no_hits(serve, team):
    class Guarded(InMemoryEngram):
        async def handle(self, signal):
            ids = {"trace_id": signal.trace_id, "parent_id": signal.id}
            return recalled_signal(**ids, engram_id="vault", hits=[], error="refused by policy")

    await team.join(engram=Guarded(engram_id="vault"))
    server = await serve(tools={"vault": {"engram": "vault"}})
    assert "refused by policy" in await server.error("vault", query="keys")


async def test_a_timeout_stops_the_neuron(server, team):
    assert "TIMED_OUT" in await server.error("hasty", prompt="sleep 60")
    await until(lambda: team.cancelled)


async def test_a_question_can_be_answered_once(server):
    question = await server.text("helper", prompt="ask")
    assert "Which currency?\n\n1. USD\n2. EUR" in question
    assert "empty" in await server.error("answer_question", question_id=id_in(question), answer=" ")
    assert await server.text("answer_question", question_id=id_in(question), answer="2") == "using EUR"
    assert "No such question" in await server.error("answer_question", question_id=id_in(question), answer="1")


async def test_each_agents_question_gets_its_own_answer(server):
    first, second = await asyncio.gather(*(server.text("legal", prompt="ask") for _ in range(2)))
    assert "Which country?" in first
    assert await server.text("answer_question", question_id=id_in(second), answer="{Peru}") == "law of {Peru}"
    assert await server.text("answer_question", question_id=id_in(first), answer="Chad") == "law of Chad"


@pytest.mark.parametrize(
    ("limit", "value"), [("tools.toolbox.QUESTION_S", 0.05), ("synapse.open_questions.MAX_OPEN_QUESTIONS", 1)]
)
async def test_a_question_that_expires_or_gives_way_is_stopped(server, team, monkeypatch, limit, value):
    monkeypatch.setattr(f"cosmo_deerflow.{limit}", value)
    first = await server.text("helper", prompt="ask")
    await server.text("helper", prompt="ask")
    await until(lambda: team.stops)
    assert "No such question" in await server.error("answer_question", question_id=id_in(first), answer="1")


async def test_a_tool_may_be_barred_from_answering(serve, team):
    server = await serve(tools={"legal": team.tools["legal"] | {"questions": False}})
    assert "may not answer: Which country?" in await server.error("legal", prompt="ask")


async def aliases(team, neuron):
    """Tools that reach `neuron` directly, exposed, and exposed then attached on each kind of Axon."""
    exposed = SynadiaDendrite(
        synapse=team.synapse,
        namespace=team.name,
        nc=team.nc,
        neuron_id=neuron,
        agent="alias",
        owner=team.name,
        drain_s=0,
    )
    await team.stack.enter_async_context(exposed)
    address = f"alias.{team.name}.default"
    await team.join(SynadiaAxon(address, neuron_id="attached", nc=team.nc, drain_s=0))
    await team.join(Axon(neuron_id="stock", neuron_fn=SynadiaNeuron(address, nc=team.nc, drain_s=0)))
    return {"direct": {"neuron": neuron}, "exposed": {"agent": address}} | {
        name: {"neuron": name} for name in ("attached", "stock")
    }


async def test_a_model_cannot_grant_a_permission_by_any_route(serve, team):
    tools = await aliases(team, "helper")
    server = await serve(tools=tools | {"open": {"neuron": "helper", "input_schema": {}}})
    for name in tools:
        assert "a model may not grant: wire the money." in await server.error(name, prompt="permit")
    assert "a model may not grant" in await server.error("direct", prompt="risk")
    grant = {"permission": {"action": "wire the money", "granted": True}}
    assert "may not hold 'permission'" in await server.error("open", **grant)
    assert "may not hold 'permission'" in await server.error("exposed", prompt=json.dumps(grant))
    assert not [input for input in team.inputs if "prompt" not in input]


async def test_a_question_and_a_stop_cross_the_bridges(serve, team):
    tools = await aliases(team, "helper")
    server = await serve(tools=tools)
    for name in tools:
        question = await server.text(name, prompt="ask")
        assert await server.text("answer_question", question_id=id_in(question), answer="2") == "using EUR"
        team.inputs.clear(), team.cancelled.clear()
        call = asyncio.create_task(server.text(name, prompt="sleep 60"))
        await until(lambda: team.inputs)
        call.cancel()
        await until(lambda: team.cancelled, 10)


async def test_deerflow_refuses_its_own_tools_by_any_route(serve, team, embed_host, standin):
    host = await embed_host(standin, namespace=team.name, max_runs=1)
    await team.join(Axon(neuron_id="bare", neuron_fn=DeerFlowNeuron(deerflow_url=standin.url)))
    tools = await aliases(team, "deerflow") | {"own": {"agent": f"df.{host.owner}"}, "bare": {"neuron": "bare"}}
    server = await serve(tools=tools)
    for name in tools:
        assert "DeerFlow may not call itself" in await server.error(name, prompt="hello"), name
    assert not standin.runs


async def test_between_calls_the_tools_are_not_sent_the_namespaces_progress(server, team):
    async def is_unheard():
        try:
            await team.nc.request(f"cosmonapse.{team.name}.CONTEXT_SYNC", b"{}", 0.2)
        except (TimeoutError, NoRespondersError) as error:
            return isinstance(error, NoRespondersError)

    for _ in range(2):
        assert await server.text("helper", prompt="this") == "helped with this"
        assert any([await is_unheard() for _ in range(10)])


async def test_a_hundred_calls_run_at_once(server):
    answers = await asyncio.gather(*(server.text("legal", prompt=f"gather 100 {n}") for n in range(100)))
    assert answers == [f"gathered {n}" for n in range(100)]


async def test_calls_of_one_moment_to_a_neuron_each_get_their_own_answer(server, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.tools.targets.AWAY_S", 30)  # the calls keep the Neuron's event loop busy too
    assert len({marked(new_trace_id()) for _ in range(1000)}) == 1000
    answers = await asyncio.gather(*(server.text("helper", prompt=str(n)) for n in range(100)))
    assert answers == [f"helped with {n}" for n in range(100)]


async def test_a_full_tool_refuses_and_leaves_room_for_others(server, team, monkeypatch):
    monkeypatch.setattr(toolbox, "MAX_CALLS", 1)
    first = asyncio.create_task(server.text("legal", prompt="gather 2 a"))
    await until(lambda: team.gathered)
    assert "OVERLOADED" in await server.error("legal", prompt="b")
    assert await server.text("helper", prompt="c") == "helped with c"
    team.all_here.set()
    assert await first == "gathered a"
