"""Strategies for the values that cross a wire."""

from dataclasses import replace

from hypothesis import strategies as st

from cosmo_deerflow.model import events, requests, results
from cosmo_deerflow.model.files import Attachment, File
from cosmo_deerflow.model.questions import FormField, Question
from cosmo_deerflow.usage import Usage

HANDLE = f"h1_{'a' * 24}_0a1b2c3d-0000-4000-8000-000000000000"
IDS = results.JobIds(HANDLE, "c1_x", "cd-1", "run", "j1_" + "b" * 24)
JOB = requests.JobRef(HANDLE)


def few(strategy):
    return st.lists(strategy, max_size=2).map(tuple)


TEXT = st.text('ab \n"\\\x01\u2028数🦌', max_size=8) | st.sampled_from(['"\\\x01🦌' * 100, "a\n\nb"])
WORD = st.text("abé", min_size=1, max_size=4)
JSON = st.sampled_from([None, True, 0, 42, 1.5, [], {}, [1, {"a": None}], {"price": 42}]) | TEXT
OBJECT = st.dictionaries(WORD, JSON, max_size=2)
USAGE = st.builds(Usage, *[st.integers(0, 10**9)] * 3)
FILES = st.builds(lambda name, data: File(name, len(data), data), WORD, st.binary(max_size=8)) | st.builds(
    File, WORD, st.integers(0, 1 << 40)
)
EVENTS = st.one_of(
    st.sampled_from([events.Queued(), events.Retry(), events.Keepalive(), events.Status("thinking: hard")]),
    st.builds(events.RunStarted, WORD, TEXT, st.none() | WORD),
    st.builds(events.Text, TEXT.filter(bool)),
    st.builds(events.Reasoning, TEXT),
    st.builds(events.ToolCall, WORD, WORD, OBJECT),
    st.builds(events.ToolResult, WORD, WORD, st.booleans(), st.none() | WORD),
    st.builds(events.Plan, st.lists(OBJECT, max_size=2)),
    st.builds(events.Subagent, WORD, WORD, TEXT),
    st.builds(events.UsageUpdate, USAGE),
    st.builds(events.FileSoFar, FILES),
)
QUESTIONS = st.builds(Question, WORD, TEXT, few(WORD), few(st.builds(FormField, WORD, WORD)))
_ANSWER = {
    "title": st.none() | TEXT,
    "usage": USAGE,
    "total_usage": USAGE,
    "files": few(FILES),
    "missing_files": few(WORD),
    "sources": few(st.builds(results.Source, TEXT, WORD, st.booleans())),
}
ANSWERS = st.builds(results.Answer, st.just(IDS), TEXT, QUESTIONS, **_ANSWER) | st.builds(
    results.Answer, st.just(IDS), TEXT, data=st.none() | st.builds(results.Data, JSON), **_ANSWER
)
RUNS = st.builds(
    requests.RunRequest,
    prompt=st.sampled_from(["hi", "/stop now"]),
    reply=st.none() | st.builds(requests.Reply, WORD, handle=st.just(HANDLE), run_id=WORD),
    attachments=few(st.builds(Attachment, WORD, st.binary(max_size=4))),
    key=st.none() | WORD,
).map(lambda request: replace(request, key=None) if request.reply else request)
_INFO = st.builds(results.JobInfo, WORD, st.just("running"), WORD, WORD, st.integers(0, 9), title=TEXT)
REPLIES = st.one_of(  # a request, and a result that it may get
    st.tuples(RUNS, ANSWERS),
    st.tuples(st.just(requests.ResultRequest(JOB)), ANSWERS),
    st.just((requests.RunRequest("hi", detach=True), results.Detached(IDS))),
    st.tuples(
        st.just(requests.StopRequest(JOB)),
        st.builds(results.Stopped, st.sampled_from([IDS, None]), st.booleans(), USAGE),
    ),
    st.tuples(
        st.just(requests.FileRequest(JOB)),
        st.builds(results.TextPiece, st.just(IDS), TEXT, *[st.just(3)] * 2, few(WORD)),
    ),
    st.just((requests.FileRequest(JOB, "a", 3), results.FilePiece(IDS, File("a", 9, b"xy", 3, "tag")))),
    st.tuples(st.just(requests.ListRequest()), st.builds(results.JobPage, few(_INFO))),
    st.tuples(st.just(requests.PlainRequest("memory")), st.builds(results.Notice, TEXT, OBJECT)),
)
