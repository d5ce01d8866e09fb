"""What is decided without a server: arguments, chunks as records, Markdown."""

import asyncio
import io
import itertools
import re
from types import SimpleNamespace

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from cosmo_deerflow import ResultFile, events
from cosmo_deerflow.cli.ask import ask
from cosmo_deerflow.cli.terminal.markdown import MarkdownStream
from cosmo_deerflow.cli.terminal.prompts import read_schema
from cosmo_deerflow.cli.terminal.recorder import Recorder
from cosmo_deerflow.client.nats import nats_options
from cosmo_deerflow.model.files import File
from cosmo_deerflow.settings.common import NatsSettings
from tests.client.running import CONTROLS
from tests.harness.processes import free_port

DOCUMENT = """# Title

A paragraph with **bold**, List<String> and a [link](http://example.com).

1. one

2. two
   - nested

```python
x = 1

y = 2
```

| a | b |
|---|---|
| 1 | 2 |

[1]: http://example.com/source
"""


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ([], "Give a PROMPT"),
        ([" "], "empty"),
        (["\udcff"], "not UTF-8"),
        (["hi", "--mode", "fast"], "flash"),
        (["hi", "--continue", ""], "empty"),
        (["hi", "--file", "absent"], "does not exist"),
        (["hi", "--file", "/dev/null"], "not a regular file"),
        (["hi", "--out-dir", "taken"], "is a file"),
        (["hi", "--record", "taken"], "exists already"),
        (["hi", "--record", "absent/run.jsonl"], "cannot be written"),
        (["--result", "h1", "--detach"], "cannot go with"),
        (["--result"], "needs a HANDLE or --key"),
        (["--last", "--continue", "c1"], "cannot go with"),
        (["hi", "--key", " "], "empty"),
        (["hi", "--budget", "0"], "range"),
        (["hi", "--schema", "{no"], "not JSON"),
        (["hi", "--schema", "absent"], "cannot be read"),
        (["--result", "h1", "--file", "taken"], "Give a PROMPT"),
    ],
)
def test_a_bad_argument_is_a_usage_error(args, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", None)
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(click.UsageError) as caught:
        ask.main([*args, "--nats-url", f"nats://127.0.0.1:{free_port()}"], standalone_mode=False)
    assert problem in caught.value.format_message()
    assert (tmp_path / "taken").read_text() == "mine"


def test_the_local_server_is_assumed_only_while_no_context_is_selected(tmp_path, monkeypatch):
    monkeypatch.setenv("NATS_CONFIG_HOME", str(tmp_path))
    assert nats_options(NatsSettings()).nats_url.get_secret_value() == "nats://127.0.0.1:4222"
    (tmp_path / "context.txt").write_text("deleted-since")
    assert nats_options(NatsSettings()).nats_url is None


def recorded(*heard):
    recorder = Recorder()
    return [record for event in heard if (record := recorder.record(event))]


def test_a_message_ends_at_a_tool_or_a_retry_and_not_at_a_blank_line_of_its_own():
    tool, texts = events.ToolCall("1", "ls", {}), map(events.Text, ["Looking.", "\n\nLost", "\n\nOne.", "\n\nTwo."])
    run = recorded(next(texts), tool, next(texts), events.Retry(), *texts)
    assert [(record.message, record.text) for record in run if record.type == "text"] == [
        (0, "Looking."),
        (1, "Lost"),
        (2, "One."),
        (2, "\n\nTwo."),
    ]


def test_a_plan_of_another_shape_is_kept_as_text():
    [record] = recorded(events.Plan([{"step": "think"}]))
    assert record.type == "status" and "think" in record.status


@pytest.mark.parametrize(
    "data", [b'{"type": "object"}', b'\xef\xbb\xbf{\r\n"type": "object"\r\n}\r\n\r\n'], ids=["clean", "Windows"]
)
def test_a_schema_is_json_or_a_file(data, tmp_path):
    (tmp_path / "s.json").write_bytes(data)
    assert read_schema(str(tmp_path / "s.json")) == read_schema(' {"type": "object"}') == {"type": "object"}


def rendered(parts, widths=(80,)):
    """The window has the next of `widths` for each part."""
    stream, lines = MarkdownStream(console := Console(file=io.StringIO())), []
    for at, part in enumerate(parts):
        console.width = widths[at % len(widths)]
        stream.add(part)
        lines += stream.take_finished() + stream.take_settled()
    lines += stream.take_all()
    return list(filter(None, ("".join(segment.text for segment in line).rstrip() for line in lines)))


LONG_BLOCKS = f"""Plain words {"and more " * 9}then **bold {"that goes on " * 9}to here**,
`code {"x " * 50}y`, a_name, 2 * 3,
a [citation:{"Long title " * 9}](http://example.com/{"a" * 90}), <http://example.com/{"b" * 90}> and a list:
- {"数据很多。" * 30}
- ~~{"struck out " * 9}text~~ [1] and _{"leaning " * 12}words_

{"".join(f"{number}. item{chr(10)}" for number in range(1, 13))}
> {"A quote goes on. " * 12}
>
> And on.

```python
{"x = 1; " * 20}

y = 2
```
"""


def test_lines_that_are_taken_before_their_block_ends_are_those_of_the_whole():
    assert rendered(re.findall("(?s).{1,3}", LONG_BLOCKS)) == rendered([LONG_BLOCKS])


@settings(max_examples=8, deadline=None)
@given(st.integers(7, 60), st.lists(st.integers(20, 140), min_size=1, max_size=5))
def test_no_character_is_lost_or_repeated_when_the_width_changes(step, widths):
    parts = [LONG_BLOCKS[at : at + step] for at in range(0, len(LONG_BLOCKS), step)]
    pieced, whole = (
        re.sub(r"[\s▌]", "", "".join(lines)) for lines in (rendered(parts, widths), rendered([LONG_BLOCKS]))
    )
    assert pieced == whole


def test_markdown_reads_the_same_however_it_is_cut_and_hides_nothing():
    whole = rendered([DOCUMENT])
    assert rendered(DOCUMENT) == whole
    assert "A paragraph with bold, List<String> and a link (http://example.com)." in whole
    assert whole[-1] == "[1]: http://example.com/source"


@given(st.lists(st.sampled_from(["\x1b", "\x9b", "&#13;", "&#12;", "<http://a/%1B>", "`", "[", "](", ")", "\n", "a"])))
def test_markdown_never_yields_a_control_character(parts):
    text = "".join(rendered(parts))
    assert not CONTROLS.findall(text) and "\r" not in text


@pytest.mark.parametrize("piece", ["word " * 100 + "\n\n", "word " * 100, "- " + "word " * 100 + "\n"])
def test_what_is_redrawn_does_not_grow_with_the_answer(piece):
    stream = MarkdownStream(Console(file=io.StringIO(), width=100))
    for _ in range(200):
        stream.add(piece)
        stream.take_finished()
        stream.take_settled()
    assert 0 < len(stream.preview()) < 100


def test_a_citation_shows_as_one_number_however_it_is_cut_and_however_often_it_comes():
    text = "A [citation:*NATS*](http://a/é) [citation:B](http://b), [citation:N](http://a/é) `[citation:C](http://c)`"
    assert rendered(text) == rendered([text]) == ["A [1] [2], [1] [citation:C](http://c)"]


def test_addresses_in_tables_and_images_are_shown_whole():
    text = "".join(rendered([f"| a |\n|---|\n| http://{'x' * 200} |\n\n![chart](http://example.com/c.png)"]))
    assert "x" * 200 in text.replace(" ", "") and "http://example.com/c.png" in text


@pytest.mark.parametrize("lengths", [[7], [7, 3], [2, 9, 5]], ids=str)
async def test_a_file_is_whole_although_replicas_give_pieces_of_other_lengths(lengths):
    content, each = bytes(range(200)), itertools.cycle(lengths)

    async def fetch(name, offset):
        length = next(each)
        await asyncio.sleep(0.001 * (offset % 3))
        return File(name, len(content), content[offset : offset + length], offset)

    tasks = asyncio.all_tasks()
    assert (await ResultFile.of(File("a", len(content)), fetch).read(), asyncio.all_tasks()) == (content, tasks)


@pytest.mark.parametrize(("piece_s", "at_once"), [(0.01, 8), (0.3, 3), (6, 1)])
async def test_a_slow_link_is_asked_for_no_more_pieces_than_it_soon_carries(monkeypatch, piece_s, at_once):
    link, asked, sent, waiting = asyncio.Lock(), [], [], []
    monkeypatch.setattr("cosmo_deerflow.client.files.time", SimpleNamespace(monotonic=lambda: len(sent) * piece_s))

    async def fetch(name, offset):
        asked.append(offset)
        waiting.append(len(asked) - len(sent))
        async with link:
            await asyncio.sleep(0.001)
            sent.append(offset)
        return File(name, 20, b"x", offset)

    assert (await ResultFile.of(File("a", 20), fetch).read(), max(waiting)) == (b"x" * 20, at_once)
