"""Structured output and sources, from each kind of caller, on the stand-in and on DeerFlow alike."""

import asyncio
import json
import secrets
import uuid
from decimal import Decimal

import pytest
from pydantic import BaseModel, HttpUrl, NaiveDatetime, field_validator

from cosmo_deerflow import BridgeError, Client
from tests.harness.callers import attached, code_of, dispatch, inline, output_of


class Unit(BaseModel):
    name: str
    staff: int
    parts: list["Unit"] = []


SCHEMA = Unit.model_json_schema()
ACME = {"name": "Acme", "staff": 12, "parts": [{"name": "Anvils", "staff": 3}]}
FITS = {"text": f"Here it is [1]:\n```json\n{json.dumps(ACME)}\n```\nAsk {{me}} for more."}
MISFITS = {"text": '{"name": "Acme", "staff": "a dozen"}'}
PROSE = {"text": "Acme has a dozen staff."}
ASKS = {"calls": [["ask_clarification", {"question": "Which Acme?", "clarification_type": "missing_info"}]]}
LOOKS = {"calls": [["ls", {"description": "look", "path": "/mnt/user-data/outputs"}]]}


def play(*replies):
    return f"{secrets.token_hex(4)} @play {json.dumps(replies)}"


def said_on(gateway, thread_id):
    """What the thread's model was told."""
    messages = gateway.call("GET", f"/api/threads/{thread_id}/state").json()["values"]["messages"]
    return [json.dumps(message["content"]) for message in messages if message["type"] == "human"]


def runs_of(gateway, thread_id):
    return len(gateway.call("GET", f"/api/threads/{thread_id}/runs").json())


@pytest.fixture(params=["nats", "dendrite"])
async def client(request, served, orchestrator):
    over_nats = request.param == "nats"
    async with (
        Client.connect(nats_url=served.nats_url, owner=served.name) if over_nats else Client.on(orchestrator) as c
    ):
        yield c


async def test_client_gets_its_model_through_a_question_and_a_repair(client):
    result = await client.run(play(ASKS, MISFITS, FITS), output=Unit, on_question=lambda question: "The first")
    assert result.data == Unit(**ACME) and result.usage.input_tokens >= 300


async def test_a_detached_job_is_repaired_and_collected_by_its_key(client):
    key, prompt = secrets.token_hex(4), play(PROSE, ASKS, FITS)
    job = await client.start(prompt, output=Unit, key=key)
    first = await client.job(job.handle, output=Unit).result(on_question=lambda question: "The first")
    again = await client.run(prompt, output=Unit, key=key)
    assert first.data == again.data == Unit(**ACME) and first.usage == again.usage
    with pytest.raises(BridgeError, match=r"differs in its output_schema\.") as raised:
        await client.run(prompt, output=list[Unit], key=key)
    assert raised.value.code == "KEY_CONFLICT"


async def test_client_can_read_the_text_of_an_answer_that_never_fitted(client):
    with pytest.raises(BridgeError, match="no JSON") as raised:
        await client.run(play(PROSE), output=Unit)
    assert raised.value.code == "BAD_OUTPUT" and raised.value.usage.input_tokens >= 300
    assert PROSE["text"] in (await client.job(raised.value.handle).partial()).text


@pytest.mark.parametrize(
    ("output", "text", "data"), [(list[int], "They are [2, 3] [1].", [2, 3]), (int | None, "null", None)]
)
async def test_any_json_type_can_be_asked_for(client, output, text, data):
    assert (await client.run(play({"text": text}), output=output)).data == data


class Deal(BaseModel):
    amount: Decimal = Decimal(0)
    site: HttpUrl | None = None
    signed: NaiveDatetime | None = None
    parties: int = 2

    @field_validator("parties")
    @classmethod
    def _are_several(cls, parties):
        assert parties > 1, "a deal takes two"
        return parties


async def test_every_caller_gets_every_digit(client, caller, orchestrator):
    prompt = play({"text": '{"amount": 1234567890123456.78, "signed": "2026-03-01T09:30:00"}'})
    exact, plain = Decimal("1234567890123456.78"), {"additionalProperties": True}
    assert (await client.run(prompt, output=Deal)).data.amount == exact
    assert (await client.run(prompt, output_schema=plain)).data["amount"] == exact
    assert json.loads((await caller.ask(prompt, output_schema=plain)).answer, parse_float=Decimal)["amount"] == exact
    assert (
        str(exact) in output_of(await dispatch(orchestrator, prompt=prompt, output_schema=plain))["meta"]["exact_data"]
    )


async def test_what_a_validator_refuses_is_repaired_once_for_all_who_collect_the_job(client, gateway):
    path = "/mnt/user-data/outputs/a.md"
    writes = {"calls": [["write_file", {"description": "write", "path": path, "content": "# Deal"}]]}
    presents = {"calls": [["present_files", {"filepaths": [path]}]]}
    replies = ({"text": text} for text in ('{"site": "ftp://a.example"}', '{"parties": 1}', '{"parties": 3}'))
    prompt = play(writes, presents, *replies)
    first = await client.run(prompt, output=Deal, key=(key := str(uuid.uuid4())))
    again = await client.run(prompt, output=Deal, key=key)
    collected = await client.job(first.handle, output=Deal).result()
    assert first.data == again.data == collected.data == Deal(parties=3)
    assert first.usage == again.usage == collected.usage and first.usage.input_tokens >= 500
    assert await first.files["a.md"].read() == b"# Deal"
    assert "a deal takes two" in (await client.run("@history", conversation=first.conversation)).text


@pytest.mark.parametrize(("budget", "calls"), [(None, 3), (100, 1)])
async def test_a_validator_gets_two_repairs_at_most_and_none_past_the_budget(client, budget, calls):
    with pytest.raises(BridgeError, match="a deal takes two") as raised:
        await client.run(play({"text": '{"parties": 1}'}), output=Deal, token_budget=budget)
    assert raised.value.code == "BAD_OUTPUT" and calls <= raised.value.usage.input_tokens // 100 <= calls + 1


async def test_the_order_of_an_enum_is_no_conflict_and_a_conflict_names_its_part(orchestrator):
    def schema(order):
        return {"properties": {"a": {"enum": list(order)}, "b": {}}, "required": list(order)}

    request = {"prompt": play({"text": '{"a": "b", "b": 1}'}), "key": secrets.token_hex(4)}
    first, again = [await dispatch(orchestrator, **request, output_schema=schema(order)) for order in ("ab", "ba")]
    assert output_of(first) == output_of(again)
    other = await dispatch(orchestrator, **request | {"prompt": "Else", "mode": "pro"}, output_schema=schema("ba"))
    assert "differs in its prompt and mode." in other.payload["message"]


async def test_a_task_is_repaired_on_its_thread_with_the_reason(orchestrator, gateway):
    output = output_of(await dispatch(orchestrator, prompt=play(MISFITS, PROSE, FITS), output_schema=SCHEMA))
    assert output["data"] == ACME and output["response"] == FITS["text"]
    said = said_on(gateway, output["meta"]["thread_id"])
    assert "$defs" in "".join(said[:-2]) and "at $.staff" in said[-2] and "no JSON" in said[-1]


async def test_there_are_two_repairs_at_most_even_across_a_question_or_a_second_ask(orchestrator, gateway):
    request = {"prompt": play(PROSE, ASKS, PROSE, MISFITS, FITS), "output_schema": SCHEMA, "key": secrets.token_hex(4)}
    context = (await dispatch(orchestrator, **request)).payload["context"]
    failed = await dispatch(orchestrator, clarification={"answer": "The first", "handle": context["handle"]})
    assert code_of(failed) == "BAD_OUTPUT" and "$.staff" in failed.payload["message"]
    for again in (request, {"action": "result", "handle": context["handle"]}):
        assert code_of(await dispatch(orchestrator, **again)) == "BAD_OUTPUT"
    assert runs_of(gateway, context["thread_id"]) == 4


async def test_many_who_wait_for_one_job_cause_one_repair(orchestrator, gateway):
    prompt = play(PROSE | {"sleep": 0.3}, FITS)
    meta = output_of(await dispatch(orchestrator, action="detach", prompt=prompt, output_schema=SCHEMA))["meta"]
    waiting = [dispatch(orchestrator, action="result", handle=meta["handle"]) for _ in range(5)]
    assert [output_of(reply)["data"] for reply in await asyncio.gather(*waiting)] == [ACME] * 5
    assert runs_of(gateway, meta["thread_id"]) == 2


async def test_no_repair_starts_past_the_budget(orchestrator):
    failed = await dispatch(orchestrator, prompt=play(PROSE, FITS), output_schema=SCHEMA, token_budget=50)
    assert code_of(failed) in ("BAD_OUTPUT", "BUDGET_EXCEEDED")
    kept = output_of(await dispatch(orchestrator, action="file", handle=failed.payload["handle"]))
    assert kept["response"] == PROSE["text"]


async def test_a_cut_answer_gives_no_data_even_if_it_parses(orchestrator):
    cut = {"text": json.dumps(ACME), "finish": "length"}
    assert code_of(await dispatch(orchestrator, prompt=play(cut), output_schema=SCHEMA)) == "INCOMPLETE"


async def test_data_before_a_closing_remark_is_found(orchestrator):
    path = "/mnt/user-data/outputs/a.md"
    writes = {"calls": [["write_file", {"description": "write", "path": path, "content": "# Acme"}]]}
    presents = FITS | {"calls": [["present_files", {"filepaths": [path]}]]}
    output = output_of(
        await dispatch(orchestrator, prompt=play(writes, presents, {"text": "Done."}), output_schema=SCHEMA)
    )
    assert output["data"] == ACME and [file["filename"] for file in output["meta"]["artifacts"]] == ["a.md"]


async def test_a_repair_keeps_the_files_and_the_next_prompt_has_no_schema(orchestrator):
    path = "/mnt/user-data/outputs/a.md"
    report = "It is so [citation:A](https://example.com/a)."
    writes = {"calls": [["write_file", {"description": "write", "path": path, "content": report}]]}
    presents = {"calls": [["present_files", {"filepaths": [path]}]]}
    meta = output_of(await dispatch(orchestrator, prompt=play(writes, presents, PROSE, FITS), output_schema=SCHEMA))[
        "meta"
    ]
    assert [file["filename"] for file in meta["artifacts"]] == ["a.md"]
    assert [source["url"] for source in meta["sources"]] == ["https://example.com/a"]
    after = output_of(await dispatch(orchestrator, prompt=play(PROSE), conversation=meta["conversation"]))
    assert after["response"] == PROSE["text"] and "data" not in after


async def test_a_text_only_caller_gets_the_json_alone_at_once_and_later(caller):
    key = uuid.uuid4()
    prompt = play(LOOKS | {"text": "Let me look."}, ASKS, MISFITS, FITS)
    heard = await caller.ask(f"/key {key} /schema {json.dumps(SCHEMA, indent=1)} {prompt}", replies=["The first"])
    assert json.loads(heard.answer) == ACME and len(heard.questions) == 1
    for name in (heard.handle, key):
        assert json.loads((await caller.ask(f"/result {name}")).answer) == ACME


async def test_a_synadia_caller_gets_the_text_before_bad_output(caller):
    heard = await caller.ask(play(PROSE), output_schema=SCHEMA)
    assert heard.code == 500 and heard.details("error")[0]["code"] == "BAD_OUTPUT" and PROSE["text"] in heard.text


@pytest.mark.parametrize(
    "schema",
    [
        '{"type": "objekt"}',
        '{"$ref": "http://127.0.0.1:1/a"}',
        '{"$ref": "#"}',
        "[1]",
        '{"a":',
        json.dumps({"title": "x" * 70_000}),
    ],
    ids=range(6),
)
async def test_a_bad_schema_gets_400_and_no_run(caller, schema):
    heard = await caller.ask(f"/schema {schema} hello")
    assert heard.code == 400 and "schema" in heard.error and not heard.details("run")


async def test_sources_tell_what_a_tool_returned_from_what_was_made_up(orchestrator, caller, client):
    hits = "hits.txt", b"See https://example.com/real."
    reads = {"calls": [["read_file", {"description": "read", "path": "/mnt/user-data/uploads/hits.txt"}]]}
    text = (
        "[citation:Real](https://example.com/real), [citation:Again](https://example.com/real) and "
        "[citation:Fake](https://example.com/re). `[citation:Code](https://example.com/code)`"
    )
    expected = [
        {"title": "Real", "url": "https://example.com/real", "seen": True},
        {"title": "Fake", "url": "https://example.com/re", "seen": False},
    ]
    prompt = play(reads, {"text": text})
    meta = output_of(await dispatch(orchestrator, prompt=prompt, attachments=[inline(*hits)]))["meta"]
    assert (
        meta["sources"]
        == (await caller.ask(prompt, attachments=attached(hits))).details("summary")[0]["sources"]
        == expected
    )
    assert [(s.title, s.seen) for s in (await client.run(prompt, files=[hits])).sources] == [
        ("Real", True),
        ("Fake", False),
    ]
    later = output_of(await dispatch(orchestrator, prompt=play({"text": text}), conversation=meta["conversation"]))
    elsewhere = output_of(await dispatch(orchestrator, prompt=play({"text": text})))
    assert later["meta"]["sources"] == expected and [s["seen"] for s in elsewhere["meta"]["sources"]] == [False, False]


async def test_citations_inside_data_are_sources_however_json_escapes_them(orchestrator):
    text = '```json\n{"name": "See [citation:The \\"A\\" page](https:\\/\\/example.com\\/a)", "staff": 1}\n```'
    output = output_of(await dispatch(orchestrator, prompt=play({"text": text}), output_schema=SCHEMA))
    assert output["meta"]["sources"] == [{"title": 'The "A" page', "url": "https://example.com/a", "seen": False}]
