"""What one end of the Neuron's wire writes, the other reads."""

import json

from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.errors import BridgeError, error_for
from cosmo_deerflow.model import requests, results
from cosmo_deerflow.model.files import Attachment, File, StoredObject
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.synapse.inputs import read_request, write_request
from cosmo_deerflow.synapse.outputs import read_error, read_result, write_error, write_result
from cosmo_deerflow.usage import Usage

text = st.text('ab 1\n"\\\0\u2028é数🦌', max_size=12)
word = st.text("abcXYZ019_-", min_size=1, max_size=8)
count = st.integers(0, 10_000)
value = st.none() | st.booleans() | count | text | st.dictionaries(word, st.lists(text, max_size=2), max_size=2)


def maybe(strategy):
    return st.none() | strategy


def some(strategy):
    return st.lists(strategy, max_size=2).map(tuple)


prompts = {
    "prompt": text.filter(str.strip),
    "history": some(st.builds(requests.ChatMessage, st.sampled_from(["user", "assistant"]), text.filter(bool))),
    "attachments": some(st.builds(Attachment, word, st.binary(max_size=8))),
    "objects": some(st.builds(StoredObject, word, word)),
    "conversation": maybe(text),
    "mode": maybe(st.sampled_from(["flash", "ultra"])),
    "model": maybe(word),
    "assistant": maybe(word),
    "token_budget": maybe(st.integers(1, 10**9)),
    "output_schema": maybe(st.dictionaries(word, value, max_size=2)),
    "detach": st.booleans(),
    "stream": maybe(st.booleans()),
    "is_chat": st.booleans(),
}
replies = st.builds(requests.Reply, value.filter(lambda answer: answer is not None), text, maybe(word), maybe(word))
refs = st.builds(requests.JobRef, handle=word) | st.builds(requests.JobRef, key=word)
any_request = st.one_of(
    st.builds(requests.RunRequest, key=maybe(word), **prompts),
    st.builds(requests.RunRequest, reply=replies, **prompts),
    st.builds(requests.ResultRequest, refs, maybe(st.booleans())),
    st.builds(requests.StopRequest, refs),
    st.builds(requests.FileRequest, refs, maybe(text), count),
    st.builds(requests.ListRequest, count, st.integers(1, 200)),
    st.builds(requests.PlainRequest, conversation=maybe(text)),
)

usage = st.builds(Usage, count, count, count)
ids = st.builds(results.JobIds, word, text, word, maybe(word), maybe(word))
files = st.builds(File, word, count, maybe(st.binary(max_size=8)))
report = {
    "title": maybe(text),
    "usage": usage,
    "total_usage": usage,
    "files": some(files),
    "missing_files": some(word),
    "sources": some(st.builds(results.Source, text, text, st.booleans())),
}
REF, PROMPT = requests.JobRef("h"), requests.RunRequest("hi")
any_result = st.one_of(
    st.tuples(st.just(request), result)
    for request, result in [
        (PROMPT, st.builds(results.Answer, ids, text, data=maybe(st.builds(results.Data, value)), **report)),
        (PROMPT, st.builds(results.Answer, ids, text, st.builds(Question, word, text, some(word)), **report)),
        (requests.RunRequest("hi", detach=True), st.builds(results.Detached, ids)),
        (requests.StopRequest(REF), st.builds(results.Stopped, maybe(ids), st.booleans(), usage)),
        (requests.FileRequest(REF), st.builds(results.TextPiece, ids, text, count, count, some(word))),
        (
            requests.FileRequest(REF),
            st.builds(results.FilePiece, ids, st.builds(File, word, count, st.binary(), count)),
        ),
        (requests.ListRequest(), st.builds(results.JobPage, some(st.builds(results.JobInfo, key=maybe(text))))),
        (requests.PlainRequest("models"), st.builds(results.Notice, text, st.dictionaries(word, value, max_size=2))),
    ]
)


def sent(payload):
    return json.loads(json.dumps(payload))


@given(any_request)
def test_a_request_is_read_as_it_was_written(request):
    assert read_request(sent(write_request(request))) == request


@given(any_result)
def test_a_result_is_read_as_it_was_written(pair):
    request, result = pair
    assert read_result(request, sent(write_result(result))) == result


@given(st.sampled_from(["BUSY", "INCOMPLETE", "SYNADIA_429", "THEIRS"]), word, st.booleans(), maybe(word), maybe(usage))
def test_an_error_is_read_as_it_was_written(code, message, recoverable, handle, spent):
    def facts(error: BridgeError):
        return type(error), error.code, error.wire_code, error.message, error.recoverable, error.handle, error.usage

    error = error_for(code, message, recoverable).then("Go on")
    error.handle, error.usage = handle, spent
    assert facts(read_error(sent(write_error(error)))) == facts(error)
