"""Citations, and the URLs that tools really saw."""

import json
import tracemalloc
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from cosmo_deerflow.gateway.stream.seen import seen_urls
from cosmo_deerflow.gateway.wire import Message
from cosmo_deerflow.model.events import ignore
from cosmo_deerflow.model.prose import SEARCHED_AT_ONCE, Prose
from cosmo_deerflow.model.results import Data
from cosmo_deerflow.model.sources import citations, citations_of
from cosmo_deerflow.model.urls import normal_url, urls_in
from cosmo_deerflow.threads import sources
from tests.gateway.replay import END, Replay, ai, call, frames, result, update

A, B = "https://a.example/x", "https://b.example/y"


async def listed(text, returned="", data=None):
    seen = {sources.mark(url) for url in urls_in(returned)}
    return await sources.checked(SimpleNamespace(state=ignore), "t", sources.cited_in(text, data, []), seen)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (f"So [citation:A]({A}) and [CITATION: B ]({B}).", [("A", A), ("B", B)]),
        (f"{A} [citation:A]({A}) [citation:Again]({A}/#part)", [("A", A)]),
        (f"[citation:A [v2]]({A}_(b))", [("A [v2]", f"{A}_(b)")]),
        (f"[citation:`A`]({A}) `", [("`A`", A)]),
        (f"[`httpx`]({A}) [at `{A}/api`]({B})", [("`httpx`", A), (f"at `{A}/api`", B)]),
        (f"`<code>` opens [it]({A}), and `</code>` closes it", [("it", A)]),
        (f"<div><pre>a\n\nb\n\n{A}\n\nc\n\n</PRE></div>\n\n<a\nhref='{B}'>\nB\n</a>", [("B", B)]),
        (f"````md\n```\n\n{A}\n\n```\n````\n``` not a `fence`\n\n[B]({B})\r\r```\r{A}", [("B", B)]),
        (f"[10-K]({A} 'Filing') ![Chart]({B}) [F](ftp://a.example) [J](javascript:x)", [("10-K", A), ("Chart", B)]),
        (f"\ufeffSee [1] and [^n].\r\n\r\n[1]: {A}\r\n[^n]: <{B}>\r\n", [("1", A), ("^n", B)]),
        (f'<a href="{A}?a=1&amp;b=2">A</a> [B](<{B} z>)', [("A", f"{A}?a=1&b=2"), ("B", f"{B}%20z")]),
        (f"[{A}...]({A}/long) [{B}]({A}/long)", [(f"{A}...", f"{A}/long"), (B, B)]),
        (f"`{A}`\n```md\n[A]({A})\n```\n\n    curl {A}\n\n<code>{A}</code> `a\n{A}` [B]({B})", [("B", B)]),
        (f"- ~~~\n  {A}\n  ~~~\n- one ` tick\n    - [B]({B}) `", [("B", B)]),
    ],
)
async def test_every_link_outside_code_is_a_source_once(text, found):
    assert [(source.title, source.url) for source in await listed(text)] == found


AROUND = [
    *("%s", "See %s.", "(see %s)", "<%s>", "**%s**", "_%s_", "~~%s~~", "|%s|next|", "'%s'", '"%s"', "[%s]", "%s[1]"),
    *("%s\uff01", "见%s了解更多。", "「%s」", "“%s”", "%s…", "%s—and", "%s\u00a0x", "%s\u200b", "%s²", "%s👍", "«%s»"),
    *("\x1b[34m%s\x1b[0m", "{'url':'%s','n':1}", r"%s\nNext", "&quot;%s&quot;", "%s\u3001其他", "[citation: %s]"),
]
URLS = [A, f"{A}_(b)", f"{A}?q[0]=1&copy=2", "https://zh.example/wiki/哈利·波特", "https://app.example/#/report/1"]


@pytest.mark.parametrize("around", AROUND)
async def test_an_address_is_found_whole_whatever_stands_around_it(around):
    for url in URLS[: 3 if "了" in around else None]:
        if (around, url) != ("见%s了解更多。", URLS[1]):
            assert [source.url for source in await listed(around % url)] == [url]
            assert [s.seen for s in await listed(f"[a]({url}) [b]({url}9)", around % url)] == [True, False]


@pytest.mark.parametrize(
    "returned",
    [
        r"https:\/\/a.example\/x_y?a=1\u0026b=2",
        r"https://a.example/x\_y?a=1&amp;b=2",
        "https:&#x2F;&#x2F;a.example/x_y?a=1&#38;b=2",
        "https://a.exam\u00adple/x\u200b_y?a=1&b=2",
        f"{B},https://a.example/x%5Fy?a=1&b=2;{B}",
        f"{B}和https://a.example/x_y?a=1&b=2",
    ],
)
async def test_a_tools_escapes_and_invisible_characters_hide_no_address(returned):
    assert [source.seen for source in await listed(f"[a]({A}_y?a=1&b=2) [b]({A})", returned)] == [True, False]


async def test_data_gives_its_addresses_and_so_does_the_text_around_it():
    value = {"site": A, f"{A}/key": [f"    {A}/indented"]}
    found = await listed(f"By {B}:\n```json\n{json.dumps(value)}\n```", data=Data(value))
    assert {source.url for source in found} == {A, B, f"{A}/key", f"{A}/indented"}


@pytest.mark.parametrize(
    "piece",
    [
        *(
            "[",
            "[citation:",
            "[a](http://",
            "[a](http://x(",
            "` ``",
            "http://(",
            "http://[",
            "# ",
            "*",
            "```",
            " ",
            "\\",
        ),
        *("http://a\uff0c", "<code>", "href=http://a", "](<http://", "&", "http://a(b)"),
    ],
)
def test_a_long_run_of_unclosed_marks_is_read_to_its_end(piece):
    text = f"x{piece * 30_000}\n[citation:A]({A})"
    assert list(citations(text))[-1] == ("A", (A,)) and list(urls_in(text))[-1] == A


LEADS = ["", "", "", " ", "  ", "   ", "    ", "\t", "- ", "-     ", "1. ", "> ", ">", "  - "]
BODIES = [
    "@",
    "@",
    "text",
    "",
    "# @",
    "===",
    "~~~",
    "~~~",
    "~~~~",
    "~~~ @",
    "<div>",
    "<!--",
    "-->",
    "<Script>",
    "</script>",
]
LINES = st.just("") | st.tuples(st.sampled_from(LEADS), st.sampled_from(BODIES)).map("".join)


@settings(max_examples=400)
@given(st.lists(LINES, min_size=8, max_size=30), st.sampled_from(["\n", "\r\n"]), st.integers(1, 60))
@example(["<!--", "", "-->", "", "~~~", "@", "", "text"], "\n", 60)  # it ends in a block with no mark
@example(["<!--", "", "-->", "", "~~~", "@", "", "text"], "\n", 12)  # and then a piece ends
def test_code_is_what_a_parser_of_the_whole_text_takes_for_code_wherever_it_is_cut(lines, newline, length):
    lines = [line.replace("@", f"{A}{number}") for number, line in enumerate([*lines, "", "@"])]
    text, prose = newline.join(lines), Prose()
    for at in range(0, len(text), length):
        prose.feed(text[at : at + length].encode())
    code = {n for token in MarkdownIt().parse(text) if token.type in ("fence", "code_block") for n in range(*token.map)}
    expected = [(None, (f"{A}{number}",)) for number, line in enumerate(lines) if A in line and number not in code]
    assert list(citations_of(prose)) == expected


@pytest.mark.parametrize("before", range(-7, 2))
def test_an_address_is_found_where_two_searches_meet(before):
    assert list(citations(f"{'x' * (SEARCHED_AT_ONCE + before - 1)} {A}")) == [(None, (A,))]


def test_a_long_text_takes_the_memory_of_a_piece():
    piece, prose = f"{'Words. ' * 100}\n\n```\ncurl {B}\n```\n\n".encode() * 500 + f"See {A}\n\n".encode(), Prose()
    prose.feed(piece)
    tracemalloc.start()
    try:
        for _ in range(19):
            prose.feed(piece)
        assert list(citations_of(prose)) == [(None, (A,))] * 20
        assert tracemalloc.get_traced_memory()[1] < 4 * len(piece)
    finally:
        tracemalloc.stop()


def test_urls_of_one_page_compare_equal_and_others_do_not():
    same = ["HTTP://www.A.example:80/x/", f"{A}#top", f"{A}?utm_source=feed", "https://a.example/%78", f"{A}#page=2"]
    assert {normal_url(url) for url in [*same, f"{A}#:~:text=a/b", f"{A}/#/"]} == {A}
    others = [
        "https://a.example/X",
        f"{A}?id=2",
        "https://a.example:8/x",
        "http://[",
        f"{A}#/1",
        f"{A}#!2",
        f"{A}#id=3",
    ]
    assert len({A, *map(normal_url, others)}) == 1 + len(others)
    assert normal_url("https://bücher.example") == normal_url("https://xn--bcher-kva.example/")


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
