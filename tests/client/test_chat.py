"""`chat` on a terminal."""

import os
import re
import signal

from cosmo_deerflow.cli.terminal.history import JobHistory
from tests.client.conftest import asks, flags_of, on_gateways, play
from tests.client.running import on_terminal, piped
from tests.client.scripted import run, scripted, send, summary
from tests.harness.callers import until
from tests.jobs.conftest import STALLED, note
from tests.team.asking import new_word

READY = "\x1b[?2004h"  # the editor turns bracketed paste on whenever it starts to read


class Person:
    def __init__(self, terminal):
        self.terminal, self._entries = terminal, 0

    async def types(self, keys, end="\r"):
        self._entries += 1
        try:
            await until(lambda: self.terminal.raw.count(READY) >= self._entries, 15)
        except TimeoutError:
            raise AssertionError(f"no prompt for {keys!r} in:\n{self.terminal.screen}") from None
        self.terminal.type(keys + end)

    async def leaves(self):
        await self.types("\x04", end="")
        assert await self.terminal.ended() == 0


async def test_a_chat_keeps_its_conversation_through_pastes_files_questions_and_ctrl_c(standin, embed_host, tmp_path):
    (tmp_path / "my notes.txt").write_text("the secret is 42")
    chat = ["chat", *flags_of(await embed_host(standin))]
    async with on_terminal(*chat, cwd=tmp_path) as terminal:
        person = Person(terminal)
        await person.types("\x1b[200~one\rtwo\x1b[201~ thre\x01\x05e")
        await person.types("/attach my notes.txt")
        await person.types("@artifact 1")
        await person.types("@tokens 600 0.1")
        await terminal.shows("w1 ")
        terminal.type("\x03")
        await person.types("dropped\x03", end="")
        await person.types("/mode turbo")
        await person.types("@options")
        await person.types("\x04", end="")
        await person.types("2")
        await person.types(play({"sleep": 0.2} | asks("Delete 200 files?"), {"text": "Kept."}) + "\ryes")
        await person.types("no")
        await person.leaves()
    [thread] = (thread for thread in standin.threads.values() if thread.uploads)
    assert thread.uploads == {"my notes.txt": b"the secret is 42"} and (tmp_path / "report.md").exists()
    assert [run.thread_id for run in standin.runs] == [standin.runs[0].thread_id] * 7
    assert (standin.model_calls("one\ntwo three") > 0, standin.model_calls("yes"), standin.model_calls("dropped")) == (
        True,
        0,
        0,
    )
    assert "The run is stopped." in terminal.text and "error: Bad input: mode" in terminal.text
    assert standin.model_calls("SQLite") > 0 and "Kept." in terminal.text


async def test_last_goes_on_with_the_conversation_and_recalls_and_completes_what_was_typed(standin, embed_host, state):
    flags = flags_of(await embed_host(standin))
    async with on_terminal("chat", *flags) as terminal:
        person = Person(terminal)
        await person.types("/mode pro")
        await person.types("first words")
        await person.leaves()
    async with on_terminal("chat", *flags, "--last") as terminal:
        person = Person(terminal)
        await person.types("/skills")  # by its end the editor has them too
        await person.types("/dee", end="\t")
        seen = terminal.text.count("p-research")
        await until(lambda: terminal.text.count("p-research") > seen)
        terminal.type("\x03")
        await person.types("\x1b[A\x1b[A", end="")
        await until(lambda: terminal.text.count("first words") >= 2)
        terminal.type(" again\r")
        await person.types("/new")
        await person.types("@options")
        await person.types("\x03", end="")
        await person.types("/jobs")
        await terminal.shows("cancelled")
        os.kill(terminal.process.pid, signal.SIGTERM)
        assert await terminal.ended() == 130
    first, again, fresh = (run.thread_id for run in standin.runs)
    assert first == again != fresh and standin.model_calls("first words again") >= 1
    assert (state / "prompts.jsonl").stat().st_mode & 0o077 == 0


async def test_without_a_terminal_chat_points_to_ask():
    ran = await piped("chat")
    assert ran.code == 2 and "cosmo-deerflow ask" in ran.err


@on_gateways
async def test_a_line_typed_during_a_run_steers_it_and_continue_shows_the_last_turns(gateway, embed_host):
    host, words = await embed_host(gateway), new_word()
    async with on_terminal("chat", *flags_of(host)) as terminal:
        person = Person(terminal)
        await person.types(play(note(1, text="Looking."), STALLED))
        await terminal.shows("write_file")
        terminal.type(f"{words}\r")
        await terminal.shows("The report.")
        await person.types(play(note(2, text="Again."), STALLED | {"if_told": "Early."}))
        await until(lambda: "n2.txt" in terminal.text)
        terminal.type("/finish\r")
        await terminal.shows("stop_reason: asked")
        await person.leaves()
    assert f"Steered: {words}" in terminal.text and gateway.model_calls(words) >= 1
    assert len(set(re.findall(r"job=(\S+)", host.log))) == 2
    conversation = JobHistory(None).jobs()[0].conversation
    async with on_terminal("chat", *flags_of(host), "--continue", conversation) as terminal:
        await Person(terminal).leaves()
    assert re.search(rf"{words}.*The report\..*Early\.", terminal.screen, re.DOTALL)


async def test_off_clears_a_choice_for_the_chat_or_for_one_prompt_and_is_never_a_prompt(shared_nats, tmp_path):
    async def script(_, stream):
        await send(stream, run(), "ok", summary("ok"))

    (tmp_path / "a.txt").write_text("a")
    chosen = {"mode": "pro", "model": "m", "assistant": "helper", "token_budget": 500, "wrap_up": True}
    flags = ["--mode", "pro", "--model", "m", "--assistant", "helper", "--budget", "500", "--wrap-up"]
    async with (
        scripted(shared_nats.url, script) as host,
        on_terminal("chat", *host.flags, *flags, cwd=tmp_path) as terminal,
    ):
        person = Person(terminal)
        for line in [
            *("/budget off once", "all", "/attach a.txt"),
            *(f"/{name} off" for name in ("mode", "model", "assistant", "wrap-up", "attach", "final", "detach")),
            *("/budget OFF", "none", "/budget 70", "/wrap-up on", "again"),
        ]:
            await person.types(line)
        await person.leaves()
    prompts = [input for input in host.inputs if "prompt" in input]
    assert [(it["prompt"], {name: it[name] for name in (*chosen, "attachments") if name in it}) for it in prompts] == [
        ("once", {name: value for name, value in chosen.items() if name != "token_budget"}),
        ("all", chosen),
        ("none", {}),
        ("again", {"token_budget": 70, "wrap_up": True}),
    ]
    assert "error" not in terminal.text
