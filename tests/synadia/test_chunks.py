"""What the writer sends, the reader gives back."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synadia_ai.agents import Attachment, QueryChunk, ResponseChunk, StatusChunk, decode, encode
from synadia_ai.agents.messages import decode_chunk

from cosmo_deerflow import errors
from cosmo_deerflow.model import events
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.requests import FileRequest, JobRef, ResultRequest, RunRequest, StopRequest
from cosmo_deerflow.model.results import Answer, FilePiece
from cosmo_deerflow.synadia.chunks import ChunkWriter
from cosmo_deerflow.synadia.commands import DeerFlowTranslator, read_command, write_envelope
from cosmo_deerflow.synadia.reader import ChunkReader
from cosmo_deerflow.synapse.driver import read_ending
from cosmo_deerflow.synapse.inputs import read_request
from cosmo_deerflow.synapse.outputs import write_result
from cosmo_deerflow.synapse.signals import Clarification, Output, Permission
from tests.synapse.values import EVENTS, HANDLE, IDS, JSON, REPLIES, TEXT, USAGE

SIZES = st.sampled_from([1024, 4096, 1 << 20])


def writing(max_payload=1 << 20):
    return ChunkWriter(max_payload, DeerFlowTranslator().how_to_fetch, tool_outputs=True)


def fed(reader, frames, max_payload=1 << 20):
    frames = list(frames)
    assert all(len(frame.data) <= max_payload for frame in frames)
    return [event for frame in frames for event in reader.feed(decode_chunk(frame.data))]


def ending_frames(writer, reply):
    if reply.get("__clarification__"):
        return [*writer.question(Clarification(reply)), *writer.leave_question_open()]
    return list(writer.output(reply))


def said(*chunks):
    """Another agent's reply, from texts and `(status,)` tuples."""
    reader = ChunkReader(is_ours=False)
    for chunk in chunks:
        reader.feed(ResponseChunk(text=chunk) if isinstance(chunk, str) else StatusChunk(status=chunk[0]))
    return reader


@settings(max_examples=150)
@given(REPLIES, st.lists(TEXT, max_size=3), SIZES)
def test_every_result_comes_back_whatever_was_streamed_and_however_small_a_message_is(pair, streamed, max_payload):
    request, result = pair
    writer, reader = writing(max_payload), ChunkReader(is_ours=True)
    for delta in streamed:
        fed(reader, writer.event(events.Text(delta)), max_payload)
    fed(reader, ending_frames(writer, write_result(result)), max_payload)
    assert read_ending(request, reader.finish()) == result


@given(st.sampled_from(["a.md", " ", "数 据"]), st.binary(max_size=9) | st.just(b"\0\0"))
def test_a_raw_piece_comes_back_and_its_loss_is_noticed(name, data):
    piece, writer = FilePiece(IDS, File(name, 99, data, 3, "etag")), writing()
    writer.takes_raw = True
    status, raw, summary = writer.output(write_result(piece))
    assert raw.data == b"\0" + name.encode() + b"\0" + data
    fed(whole := ChunkReader(is_ours=True), [status])
    whole.feed_raw(raw.data)
    fed(whole, [summary])
    assert read_ending(FileRequest(JobRef(HANDLE), name, 3), whole.finish()) == piece
    fed(cut := ChunkReader(is_ours=True), [status, summary])
    with pytest.raises(errors.PartLost):
        cut.finish()


@given(EVENTS)
def test_every_event_for_a_caller_comes_back(event):
    writer, reader = writing(), ChunkReader(is_ours=True)
    if isinstance(event, events.ToolResult):
        fed(reader, writer.event(events.ToolCall(event.id, event.name, {})))
    heard = fed(reader, writer.event(event))
    if isinstance(event, events.FileSoFar):
        heard = fed(reader, [writer.error(errors.Incomplete("cut"))[0]])
    assert heard == ([] if isinstance(event, events.Reasoning | events.Keepalive) else [event])


@given(st.lists(st.tuples(st.text("ab \n", min_size=1, max_size=6), st.booleans()), max_size=5), TEXT.filter(bool))
def test_an_answer_of_several_streamed_messages_is_not_sent_twice(earlier, last):
    messages = [*earlier, (last, True)]
    transcript, answer = "\n\n".join(t for t, _ in messages), "\n\n".join(t for t, counts in messages if counts)
    writer, reader = writing(), ChunkReader(is_ours=True)
    fed(reader, writer.event(events.Text(transcript)))
    assert fed(reader, writer.output({"response": answer})) == []
    assert reader.finish() == Output({"response": answer})


@given(TEXT, st.dictionaries(st.sampled_from(["price", "data", "meta", "parts", "question"]), JSON), SIZES)
def test_no_field_of_another_neurons_output_is_lost(response, rest, max_payload):
    writer, reader = writing(max_payload), ChunkReader(is_ours=True)
    fed(reader, writer.output({"response": response} | rest), max_payload)
    assert reader.finish() == Output({"response": response} | rest)


@pytest.mark.parametrize("max_payload", [1024, 1 << 20])
def test_the_loss_of_any_needed_chunk_is_noticed(max_payload):
    files = (File("a", 1, b"a"), File("b", 1, b"b"), File("large", 9))
    result = Answer(IDS, "word " * 100, files=files, title="t" * 900)
    frames = list(writing(max_payload).output(write_result(result) | {"price": 42}))
    for lost in (number for number, frame in enumerate(frames) if frame.needed and b'"note:' not in frame.data):
        reader = ChunkReader(is_ours=True)
        with pytest.raises(errors.PartLost):
            fed(reader, frames[:lost] + frames[lost + 1 :])
            reader.finish()


WIRE_ERRORS = [kind for kind in errors.BridgeError.__subclasses__() if kind.__module__ == errors.__name__]


@given(st.sampled_from(WIRE_ERRORS), st.booleans(), st.none() | st.just(HANDLE), USAGE)
def test_an_error_comes_back_with_its_fields(kind, recoverable, handle, usage):
    sent = kind("It broke", recoverable=recoverable, handle=handle, conversation="c", usage=usage).then("Try again")
    status, headers, body = writing().error(sent)
    reader = ChunkReader(is_ours=True)
    fed(reader, [status])
    got = reader.error(int(headers["Nats-Service-Error-Code"]), headers["Nats-Service-Error"], body)
    fields = ("code", "message", "recoverable", "handle", "conversation", "usage")
    assert type(got) is kind and [getattr(got, name) for name in fields] == [getattr(sent, name) for name in fields]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.KeyConflict("x"), "409"),
        (errors.BudgetExceeded("x"), "429"),
        (errors.BudgetExceeded("x", handle=HANDLE), "500"),
        (errors.Incomplete("x"), "500"),
    ],
)
def test_an_error_has_its_status(error, status):
    assert writing().error(error)[1]["Nats-Service-Error-Code"] == status


@pytest.mark.parametrize("max_payload", [512, 1024, 2048, 4096])
@pytest.mark.parametrize("message", ["{long} Use /result {handle}", "{long} {handle} {long}"])
def test_a_small_max_payload_never_cuts_the_handle_in_an_error(max_payload, message):
    error = errors.error_for("RUN_FAILED", message.format(long="数" * 900, handle=HANDLE), True)
    error.handle = HANDLE
    status, headers, body = writing(max_payload).error(error)
    assert HANDLE in headers["Nats-Service-Error"] and HANDLE.encode() in status.data
    assert (
        len(body) + len("".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()) < max_payload - 12
    )


def test_with_a_schema_the_text_is_the_json_alone():
    reply = write_result(Answer(IDS, "Here: {}", files=(File("big.pdf", 9 << 20),))) | {"data": {"name": "数"}}
    chunks = [decode_chunk(frame.data) for frame in writing().output(reply)]
    assert json.loads("".join(c.text for c in chunks if isinstance(c, ResponseChunk))) == {"name": "数"}


@pytest.mark.parametrize(("job", "total"), [({"job_id": "j"}, 7), ({}, 12)])
def test_tokens_add_up_across_questions_unless_they_are_a_whole_jobs(job, total):
    writer, reader = writing(), ChunkReader(is_ours=True)
    fed(reader, writer.question(Clarification({"question": "?", "context": job | {"usage": {"total_tokens": 5}}})))
    fed(reader, writer.output({"response": "ok", "meta": job | {"usage": {"total_tokens": 7}}}))
    assert reader.finish().value["meta"]["usage"] == {"total_tokens": total}


def test_a_permission_is_still_one():
    asked, reader = Permission({"action": "delete it", "reason": "old"}), ChunkReader(is_ours=True)
    fed(reader, writing().question(asked))
    assert reader.query(QueryChunk(id="1", reply_subject="x", prompt="?")) == asked


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        (["dra", "ft", ("retry",), "final"], "final"),
        (["draft", ("retry",), "\n\nagain", ("retry",), "\n\nfinal"], "final"),
        (["Look.", ('tool_result:{"tool_use_id":"1"}',), "\n\ndraft", ("retry",), "final"], "Look.\n\nfinal"),
        (["Look.", ('tool_result:{"tool_use_id":"1"}',), ("retry",), " Done."], "Look. Done."),
        (["a", ("retry: in 3 s",), "b", ('summary:{"words":2}',), ("error:none",)], "ab"),
    ],
)
def test_another_agents_text_loses_only_what_it_abandons(chunks, text):
    assert said(*chunks).finish().value["response"] == text


def test_another_agent_says_whether_its_error_is_recoverable():
    by_status = said(('error:{"code":"X","recoverable":true}',)).error(500, "no", b"")
    by_body = said().error(500, "no", b'{"error":"x","recoverable":true}')
    assert {(error.code, error.recoverable) for error in (by_status, by_body)} == {("SYNADIA_500", True)}
    assert not said().error(429, "no", b'{"error":"x","recoverable":false}').recoverable
    assert said().error(429, "no", b"[").recoverable


def test_another_agents_file_gets_a_safe_name():
    reader = said()
    reader.feed(ResponseChunk(text="", attachments=[Attachment.from_bytes("../x", b"1")]))
    assert reader.files == [File("file_.._x", 1, b"1")]


@given(REPLIES)
def test_our_own_envelope_gives_the_request_back(pair):
    envelope = decode(encode(write_envelope(pair[0])))
    assert read_request(DeerFlowTranslator().translate(envelope.prompt, envelope.extras, signed=False)) == pair[0]


UUID = "0a1b2c3d-0000-4000-8000-000000000000"
JOB_ID = "j1_" + "a" * 24


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("/key k /budget 200 /detach hi", {"key": "k", "token_budget": 200, "action": "detach", "prompt": "hi"}),
        (
            '/schema {"title": "a } b"}\n/mode pro hi',
            {"output_schema": {"title": "a } b"}, "mode": "pro", "prompt": "hi"},
        ),
        ("/list", {"action": "list"}),
        ("/list 20 10", {"action": "list", "offset": 20, "limit": 10}),
        ("/skills\r\n", {"action": "skills"}),
        ("/continue c /memory", {"action": "memory", "conversation": "c"}),
        ("/continue c /forget", {"action": "forget", "conversation": "c"}),
        ("/key k /result", {"action": "result", "key": "k"}),
        ("/result q3/acme", {"action": "result", "key": "q3/acme"}),
        (f"/stop {JOB_ID}", {"action": "stop", "handle": JOB_ID}),
        (f"/file {HANDLE} 7", {"action": "file", "handle": HANDLE, "offset": 7}),
        (f"/file {HANDLE} 7 a b.md", {"action": "file", "handle": HANDLE, "offset": 7, "filename": "a b.md"}),
    ],
)
def test_a_command_means_the_same_as_its_fields(text, fields):
    assert read_command(text, signed=True) == read_request(fields)


def test_an_unsigned_callers_word_is_a_key_only_if_it_is_a_uuid():
    assert read_command(f"/stop {UUID}", signed=False) == StopRequest(JobRef(key=UUID))
    assert read_command("/result nope", signed=False) == ResultRequest(JobRef(handle="nope"))
    assert read_command("/keys hi", signed=False) == replace(RunRequest(), prompt="/keys hi")


@pytest.mark.parametrize(
    "text",
    [
        *("/budget x hi", "/budget -1 hi", "/budget 0 hi", "/key k", "/list a", "/list 1 2 3", "/list 0 9999"),
        *("/schema { hi", '/schema {"a": NaN} hi', "/schema [] hi", "/schema {}", "/mode pro /memory", "/forget all"),
        pytest.param("/schema " + "[" * 100_000, id="deep"),
    ],
)
def test_a_bad_command_is_bad_input(text):
    with pytest.raises(errors.BadInput):
        read_command(text, signed=True)
