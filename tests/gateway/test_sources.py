"""Citations, and the URLs that tools really saw."""

import json

import msgspec
import pytest

from cosmo_deerflow.gateway.stream.seen import seen_urls
from cosmo_deerflow.gateway.wire import Message
from cosmo_deerflow.model.sources import citations, normal_url, urls_in
from tests.gateway.replay import END, Replay, ai, call, frames, result, update

A, B = "https://a.example/x", "https://b.example/y"


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (f"So [citation:A]({A}) and [CITATION: B ]({B}).", [("A", A), ("B", B)]),
        (f"[citation:A]({A}) [citation:Again]({A}/#part)", [("A", A)]),
        (f"[citation:A [v2]]({A}_(b))", [("A [v2]", f"{A}_(b)")]),
        (f"[citation:`A`]({A}) `", [("`A`", A)]),
        (f"[plain]({A}) ![citation:I]({A}) [citation:F](ftp://a.example) [citation:J](javascript:x)", []),
        (f"`[citation:A]({A})`\n```md\n[citation:A]({A})\n```\n[citation:B]({B})", [("B", B)]),
        (f"## Sources\r\n- [A]({A}) - note\r\n### More\r\n1. [B]({B})\r\n", [("A", A), ("B", B)]),
        (f"\ufeff**SOURCES:**\n- [A]({A})\n## Next\n[B]({B})", [("A", A)]),
        (f"## Sources of error\n[A]({A})", []),
    ],
)
def test_citations_are_distinct_and_in_order(text, found):
    assert citations(text) == found


@pytest.mark.parametrize(
    "piece", ["[", "[citation:", "[a](http://", "[a](http://x(", "` ``", "http://(", "http://[", "# ", "*", "```", " "]
)
def test_a_long_run_of_unclosed_marks_is_read_to_its_end(piece):
    text = f"x{piece * 50_000}\n[citation:A]({A})"
    assert citations(text)[-1] == ("A", A) and list(urls_in(text))[-1] == A


def test_urls_of_one_page_compare_equal_and_others_do_not():
    same = ["HTTP://www.A.example:80/x/", f"{A}#top", f"{A}?utm_source=feed", "https://a.example/%78"]
    assert {normal_url(url) for url in same} == {A}
    assert A not in {
        normal_url(url) for url in ["https://a.example/X", f"{A}?id=2", "https://a.example:8/x", "http://["]
    }


def used(*pairs):
    messages = [m for one, text in pairs for m in (ai("", tool_calls=[one]), result(one, text))]
    return seen_urls(msgspec.convert(messages, list[Message]))


@pytest.mark.parametrize(
    ("pairs", "seen"),
    [
        ([(call("web_search", query="x"), json.dumps([{"url": A, "snippet": f"See\n{B}."}]))], {A, B}),
        ([(call("web_search", query=A), json.dumps({"query": A, "results": [{"url": B}]}))], {B}),
        ([(call("web_search", query=A), json.dumps({"query": A, "results": [{"url": A}]}))], {A}),
        ([(call("web_search", query=A), json.dumps({"error": "No results", "query": A}))], set()),
        ([(call("web_fetch", url=A), f"# Page\n\n[link]({B})")], {A, B}),
        ([(call("web_fetch", url=A), f"Error: 404 for {A}")], set()),
        ([(call("team_pricing", prompt=f"Check {A}"), f"You said {A}; see {B}")], {B}),
        ([(call("task", prompt="go"), f"Task Succeeded. Result: {A}")], set()),
        ([(call("write_file", path="n", content=A), "OK"), (call("bash", command="cat n"), A)], set()),
        ([(call("read_file", path="/mnt/user-data/outputs/report.md"), A)], set()),
        ([(call("read_file", path="/mnt/user-data/outputs/.tool-results/1.txt"), A)], {A}),
        ([(call("read_file", path="/mnt/user-data/uploads/links.txt"), A)], {A}),
    ],
)
def test_a_url_is_seen_only_if_a_tool_returned_or_fetched_it(pairs, seen):
    assert used(*pairs) == seen


async def test_a_subagents_tool_results_are_seen_and_its_prose_is_not():
    fetch = call("web_fetch", url=A)
    steps = [ai(f"Try {B}", "s", tool_calls=[fetch]), result(fetch, "# Page")]
    running = [("custom", {"type": "task_running", "task_id": "t", "message": step}) for step in steps]
    replay = Replay([[*frames(*running, update(ai("Done."))), END]])
    await replay.result()
    assert replay.follower.seen == {A}
