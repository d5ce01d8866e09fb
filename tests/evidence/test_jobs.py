"""Jobs with `evidence`, from the prompt to the statuses."""

import asyncio
import io
import json
import re
import zipfile

import pytest
from cosmonapse import Effector
from pydantic import BaseModel

from cosmo_deerflow import BridgeError
from cosmo_deerflow.testing import StandInGateway, ToolCall
from tests.client.conftest import asks, flags_of, play
from tests.client.running import CONTROLS, HOSTILE, on_terminal, piped
from tests.harness.callers import attached, inline, until
from tests.jobs.test_erasing import store_bytes
from tests.tools.conftest import calls, client_of

FACT, LIE = "Acme has 40 employees", "Acme has 90 employees"
FILE = ("acme.txt", f"\ufeffAbout us\r\n{FACT}.\r\n".encode())
SCHEMA = {"type": "object", "properties": {"staff": {"type": "integer"}}, "required": ["staff"]}
PATH = {"description": "file", "path": "/mnt/user-data/uploads/acme.txt"}
READ = calls("read_file", PATH)
A, B, LONG = "https://a.example/10k", "https://b.example/", "https://long.example/"
PAGES = {A: f"# Acme\n\n{FACT}.", LONG: "Some filler.\n" * 900 + f"{FACT}.\n" + "More filler.\n" * 900}


class Company(BaseModel):
    staff: int


def says(staff=40, quote=FACT, source="acme.txt"):
    return {
        "text": json.dumps(
            {"data": {"staff": staff}, "evidence": [{"field": "/staff", "source": source, "quote": quote}]}
        )
    }


def claims(*pairs):
    """An answer with one true field for each source and quote."""
    evidence = [{"field": f"/{at}", "source": source, "quote": quote} for at, (source, quote) in enumerate(pairs)]
    return {"text": json.dumps({"data": [True] * len(pairs), "evidence": evidence})}


def quoted(evidence):
    return [(entry["status"] if isinstance(entry, dict) else entry.status) == "quoted" for entry in evidence]


def web(tool, args):
    hits = [{"title": "A", "url": A, "content": FACT}, {"title": "B", "url": B, "content": "Globex has 7 offices"}]
    return json.dumps({"query": args["query"], "results": hits}) if tool == "search" else PAGES[args["url"]]


async def web_tools(team):
    """The tools of an MCP server that DeerFlow is to know as `web`."""
    (effector := Effector.serve(effector_id="web")).on_tool_call(web)
    await team.join(effector=effector)
    takes = {"search": "query", "fetch": "url"}
    return {
        name: {"effector": "web", "tool": name, "open": True, "input_schema": {"properties": {one: {"type": "string"}}}}
        for name, one in takes.items()
    }


@pytest.fixture
async def researcher(serve, host_of, team):
    """A host whose DeerFlow has the team's tools, and `web_search` and `web_fetch` from a second MCP server."""
    second = await serve(tools=await web_tools(team))
    host = await host_of((await serve()).settings, others={"web": second.settings})
    host.client = await client_of(host, team)
    return host


@pytest.mark.parametrize(
    ("staff", "quote", "status"),
    [(40, FACT, "quoted"), (9000, "Acme has 9000 employees", "not_found"), (9000, FACT, "value_differs")],
)
async def test_each_field_gets_its_status_and_what_is_not_quoted_is_repaired_twice(
    researcher, deerflow, staff, quote, status
):
    told, prompt = f"/staff is {status}", play(READ, says(staff, quote))
    before = await asyncio.to_thread(deerflow[0].model_calls, told)
    result = await researcher.client.run(prompt, files=[FILE], output=Company, evidence="report")
    [entry] = result.evidence
    assert (result.data.staff, entry.field, entry.source, entry.quote, entry.status) == (
        *(staff, "/staff", "acme.txt", quote, status),
    )
    assert await asyncio.to_thread(deerflow[0].model_calls, told) - before == (0 if status == "quoted" else 2)


async def test_require_takes_a_repair_and_fails_without_one(researcher):
    terms = {"files": [FILE], "output": Company, "evidence": "require"}
    repaired = await researcher.client.run(play(READ, {"text": '{"staff": 40}'}, says(90, LIE), says()), **terms)
    assert (repaired.data.staff, quoted(repaired.evidence)) == (40, [True])
    with pytest.raises(BridgeError, match="/staff is missing") as failure:
        await researcher.client.run(play({"text": '{"staff": 40}'}), **terms)
    partial = await researcher.client.job(failure.value.handle).partial()
    assert (failure.value.code, [entry.status for entry in partial.evidence]) == ("BAD_OUTPUT", ["missing"])


async def test_a_quote_holds_only_for_the_source_that_gave_it(researcher):
    search, helper = {"query": LIE}, {"prompt": LIE}
    work = calls(
        "web_search", search, "web_fetch", {"url": LONG}, "bus_pricing", {"company": "X"}, "bus_helper", helper
    )
    true = [(A, FACT), (B, "Globex has 7 offices"), (LONG, FACT), ("pricing", '"price": 42')]
    false = [(B, FACT), (A, LIE), (LONG, LIE), ("helper", LIE), ("helper", '"price": 42')]
    result = await researcher.client.run(play(work, claims(*true, *false)), output=list[bool], evidence="report")
    assert quoted(result.evidence) == [True] * len(true) + [False] * len(false)


async def test_a_subagents_tools_count_and_its_summary_does_not(researcher, deerflow):
    work = play(calls("web_fetch", {"url": A}, "bus_pricing", {"company": "X"}), {"text": LIE})
    task = {"description": "look", "subagent_type": "general-purpose", "prompt": work}
    answer = claims(("bus_pricing", '"price": 42'), (A, FACT), (A, LIE), ("task", LIE))
    prompt = "@play " + json.dumps([calls("task", task), answer]).replace("@", "\\u0040")
    result = await researcher.client.run(prompt, mode="ultra", output=list[bool], evidence="report")
    runs = (await asyncio.to_thread(deerflow[0].call, "GET", f"/api/threads/{await thread_of(researcher)}/runs")).json()
    shows_results = "stop_reason" in runs[0]  # as 2.1 does
    assert quoted(result.evidence) == [True, shows_results, False, False]


async def thread_of(host):
    return (await host.wait_for(r"thread=(\S+)"))[1]


async def test_what_the_model_wrote_is_no_source_even_over_an_upload(researcher):
    notes = {"description": "notes", "path": "/mnt/user-data/workspace/notes.txt"}
    writes = calls("write_file", PATH | {"content": LIE}, "write_file", notes | {"content": LIE})
    answer = claims(("acme.txt", FACT), ("acme.txt", LIE), ("notes.txt", LIE), ("read_file", LIE))
    prompt = play(READ, writes, calls("read_file", PATH, "read_file", notes), answer)
    result = await researcher.client.run(prompt, files=[FILE], output=list[bool], evidence="report")
    assert quoted(result.evidence) == [True, False, False, False]


async def test_an_earlier_turn_counts_unless_its_file_was_written_over(researcher):
    other = "b.txt", b"Globex has 7 offices"
    change = calls("str_replace", PATH | {"old_str": "40", "new_str": "90"})
    first = await researcher.client.run(
        play(READ, change, calls("web_fetch", {"url": LONG}), {"text": "Done."}), files=[FILE, other]
    )
    answer = claims((LONG, FACT), ("B.txt", "Globex has 7 offices"), ("acme.txt", LIE))
    result = await researcher.client.run(play(answer), conversation=first.handle, output=list[bool], evidence="report")
    assert (quoted(result.evidence), first.evidence) == ([True, True, False], ())


async def test_a_moved_result_that_a_later_turn_writes_over_keeps_its_own_words(researcher, deerflow):
    terms = {"output": list[bool], "evidence": "report"}
    first = await researcher.client.run(play(calls("web_fetch", {"url": LONG}), claims((LONG, FACT))), **terms)
    thread = f"/api/threads/{await thread_of(researcher)}"
    state = (await asyncio.to_thread(deerflow[0].call, "GET", f"{thread}/state")).text
    file = {"description": "result", "path": re.search(r"saved to (/mnt/\S+)", state)[1]}
    steps = calls("read_file", file), calls("str_replace", file | CHANGE), calls("read_file", file)
    prompt = play(*steps, claims((LONG, LIE), (LONG, FACT)))
    result = await researcher.client.run(prompt, conversation=first.handle, **terms)
    assert LIE in (await asyncio.to_thread(deerflow[0].call, "GET", f"{thread}/artifacts{file['path']}")).text
    assert quoted(result.evidence) == [False, True]


async def test_a_quote_holds_after_deerflow_has_summarized_its_result_away(researcher, deerflow):
    """A real DeerFlow summarizes by default past 32,000 tokens, and keeps the last ten messages."""
    terms, filler = {"output": list[bool], "evidence": "report"}, "Some more words. " * 4000
    result = await researcher.client.run(play(calls("web_fetch", {"url": A}), claims((A, FACT))), **terms)
    for _ in range(6):
        await researcher.client.run(f"{filler} @tokens 1", conversation=result.handle)
    state = await asyncio.to_thread(deerflow[0].call, "GET", f"/api/threads/{await thread_of(researcher)}/state")
    has_result = any(message["type"] == "tool" for message in state.json()["values"]["messages"])
    result = await researcher.client.run(play(claims((A, FACT), (A, LIE))), conversation=result.handle, **terms)
    assert (has_result, quoted(result.evidence)) == (not deerflow[0].is_real, [True, False])


async def test_a_converted_document_counts_under_both_its_names(researcher, deerflow):
    words = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(document := io.BytesIO(), "w") as parts:
        parts.writestr(
            "[Content_Types].xml", '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"/>'
        )
        body = f"<w:body><w:p><w:r><w:t>{FACT}</w:t></w:r></w:p></w:body>"
        parts.writestr("word/document.xml", f'<w:document xmlns:w="{words}">{body}</w:document>')
    quote = FACT if deerflow[0].is_real else "q3.docx"  # the stand-in's conversion only names the file
    prompt, files = play(claims(("q3.docx", quote), ("q3.md", quote))), [("q3.docx", document.getvalue())]
    result = await researcher.client.run(prompt, files=files, output=list[bool], evidence="report")
    assert quoted(result.evidence) == [True, True]


async def test_a_text_only_caller_and_the_terminal_get_it_through_a_question(researcher, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    async with researcher.caller() as caller:
        command = f"/evidence Require /schema {json.dumps(SCHEMA)} {play(READ, asks('Which?'), says())}"
        heard = await caller.ask(command, attachments=attached(FILE), replies=["Acme"])
        assert (json.loads(heard.answer), quoted(heard.details("summary")[0]["meta"]["evidence"])) == (
            {"staff": 40},
            [True],
        )
        assert "`/staff`: quoted" in (await caller.ask(f"/transcript {heard.handle}")).answer
        for bad in "/evidence report hi", f"/evidence always /schema {json.dumps(SCHEMA)} hi":
            assert (await caller.ask(bad)).code == 400
    ask = ["ask", *flags_of(researcher), "--schema", json.dumps(SCHEMA), "--evidence", "report"]
    ran = await piped(*ask, play(calls("web_fetch", {"url": A}), says(source=A)))
    assert json.loads(ran.out) == {"staff": 40}
    assert f"FIELD VALUE STATUS SOURCE /staff 40 quoted {A}" in " ".join(ran.err.split())
    async with on_terminal(*ask, play(says(source=HOSTILE))) as terminal:
        assert await terminal.ended() == 0
    assert "not_found" in terminal.screen and not CONTROLS.findall(terminal.text)


TERMS = {"output_schema": {"type": "array"}, "evidence": "report"}


@pytest.mark.parametrize("pause_s", [0, 0.3])
async def test_a_moved_result_that_the_model_changes_never_gives_its_words(either, replica, pause_s):
    async def script(turn):
        if turn.history or len(turn.results) == 3:
            return claims((LONG, LIE), (LONG, FACT))["text"]
        if not turn.results:
            return ToolCall("web_fetch", {"url": LONG})
        [(name, text)] = next(iter(either.threads.values())).outputs.items()
        file = {"description": "result", "path": f"/mnt/user-data/outputs/{name}"}
        if len(turn.results) == 1 and not pause_s:  # before the host can fetch it
            next(iter(either.threads.values())).outputs[name] = text.replace(b"40", b"90")
        await asyncio.sleep(pause_s)
        return ToolCall("read_file", file) if len(turn.results) == 1 else ToolCall("str_replace", file | CHANGE)

    either.script, either.tools = script, {"web_fetch": lambda args: PAGES[LONG]}
    lie, fact = quoted((await (await replica(either)).ok("go", **TERMS))["meta"]["evidence"])
    assert not lie and (fact or not pause_s)


CHANGE = {"old_str": "has 40", "new_str": "has 90"}


@pytest.mark.usefixtures("short_leases")
@pytest.mark.parametrize("mishap", ["summary", "host", "gateway"])
async def test_evidence_outlives_a_summary_a_host_and_a_gateway(either, doomed, replica, mishap):
    either.tools = {"web_fetch": lambda args: PAGES[args["url"]]}
    dying, heir = await doomed(), await replica(either)
    answer = claims((A, FACT), (LONG, FACT), ("acme.txt", FACT)) | {"sleep": 0.7}
    steps = [calls("web_fetch", {"url": A}), calls("web_fetch", {"url": LONG}), answer]
    started = await dying.detach(
        play(*steps[:2], asks("Which?")) if mishap == "summary" else play(*steps), attachments=[inline(*FILE)], **TERMS
    )
    if mishap == "summary":
        asked = await heir(action="result", handle=started["handle"])
        next(iter(either.threads.values())).messages.clear()
        await heir.answer(asked, play(answer))
    elif mishap == "host":
        await dying.die()
    else:
        await until(lambda: either.model_calls() == 3)
        await either.crash()
        await either.restart()
    assert quoted((await heir.ok(action="result", handle=started["handle"]))["meta"]["evidence"]) == [True] * 3


async def test_what_is_kept_is_bounded_and_erased_and_callers_see_none_of_it(replica, tmp_path, monkeypatch):
    monkeypatch.setattr("cosmo_deerflow.store.results.MAX_JOB_BYTES", 3000)
    async with StandInGateway(tools={"web_fetch": lambda args: f"{FACT}. Hidden{args['url'][-1] * 2000}"}) as gateway:
        host = await replica(gateway, job_store=(url := f"sqlite:///{tmp_path}/kept.db"))
        fetches = (calls("web_fetch", {"url": f"{B}{letter}"}) for letter in "xy")
        reply = await host.ok(play(*fetches, claims((f"{B}x", FACT))), key="k", **TERMS)
        shown = [reply, *[await host.ok(action=action, key="k") for action in ("status", "transcript")]]
        assert "Hidden" not in json.dumps(shown) and quoted(reply["meta"]["evidence"]) == [True]
        assert (b"Hiddenx" in store_bytes(url), b"Hiddeny" in store_bytes(url)) == (True, False)
        conflict = await host(play(claims()), key="k", **TERMS | {"evidence": "require"})
        assert (conflict["code"], "evidence" in conflict["message"]) == ("KEY_CONFLICT", True)
        await host.ok(action="delete", key="k")
        assert b"Hidden" not in store_bytes(url)


async def test_a_report_whose_budget_allows_no_repair_still_gives_its_data(standin, replica):
    host, prompt = await replica(standin), play(says())
    terms = {"output_schema": SCHEMA, "token_budget": 50}
    reply = await host.ok(prompt, evidence="report", **terms)
    assert (reply["data"], quoted(reply["meta"]["evidence"])) == ({"staff": 40}, [False])
    assert (await host(prompt, evidence="require", **terms))["code"] == "BUDGET_EXCEEDED"
