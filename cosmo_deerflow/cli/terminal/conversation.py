"""One `chat`: what each typed line does, and what carries over to the next."""

import asyncio
import shlex
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.segment import SegmentLines
from rich.text import Text

from cosmo_deerflow.cli.terminal import lines
from cosmo_deerflow.cli.terminal.call import Call
from cosmo_deerflow.cli.terminal.editor import Editor
from cosmo_deerflow.cli.terminal.escape import escape_controls
from cosmo_deerflow.cli.terminal.job_call import JobCall
from cosmo_deerflow.cli.terminal.keyboard import without_echo
from cosmo_deerflow.cli.terminal.lifetime import Interrupts, run_call
from cosmo_deerflow.cli.terminal.listing import OPEN_STATES, list_jobs, print_table
from cosmo_deerflow.cli.terminal.markdown import MarkdownStream
from cosmo_deerflow.cli.terminal.output import Output, View, logging_to
from cosmo_deerflow.cli.terminal.peer import Peer
from cosmo_deerflow.cli.terminal.prompts import Choices
from cosmo_deerflow.cli.terminal.steerer import Steerer
from cosmo_deerflow.client.transport import expect
from cosmo_deerflow.client.uploads import checked_uploads
from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.ids import is_handle
from cosmo_deerflow.model.requests import (
    DeleteRequest,
    JobRef,
    ListRequest,
    PlainRequest,
    Reply,
    Request,
    ResultRequest,
    RunRequest,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import Transcript
from cosmo_deerflow.synadia.commands import USAGE, read_command

LISTED_JOBS = 10
SHOWN_JOBS, SHOWN_LINES = 3, 200  # how much of an earlier conversation is shown when a chat goes on with it
_STICKY = {"/mode": "mode", "/model": "model", "/assistant": "assistant", "/budget": "token_budget"}
_FOR_ONE_PROMPT = ("/detach", "/final", "/key", "/schema", "/evidence")
_OWN = {
    "attach": ("/attach PATH...", "send these files with the next prompt; alone, drop them"),
    "new": ("/new", "start a new conversation"),
    "jobs": ("/jobs", "list your latest jobs"),
    "help": ("/help", "show this list"),
    "quit": ("/quit", "leave, as Ctrl-D does"),
}
COMMANDS = {name: usage for name, usage in USAGE.items() if name not in ("list", "file")} | _OWN
_KEYS = (
    "/mode, /model, /assistant and /budget with no PROMPT hold for the rest of the chat, as /wrap-up on does.\n"
    "The value `off` clears each of them.\n"
    "Tab completes commands and skills. Alt-Enter starts a new line. Ctrl-C stops the run.\n"
    "A line typed during a run steers it, and /finish there has it write up what it has."
)


class Conversation:
    """A person's turns with DeerFlow."""

    def __init__(self, peer: Peer, choices: Choices, files: tuple[Path, ...], out_dir: Path) -> None:
        self.choices = choices
        self._peer = peer
        self._files = files
        self._out_dir = out_dir
        self._asking: str | None = None  # the handle of a job whose question was shown, and left open
        self._draft = ""  # what was typed during a run, and was not sent
        self._handle: str | None = None  # the handle of the conversation's latest job
        self._console = View().console
        self._interrupts = Interrupts()
        self._meanings = {name: meaning for name, (_, meaning) in COMMANDS.items()}
        self._editor = Editor(self._console, self._meanings, self._interrupts.press)

    async def run(self, *, from_last: bool) -> bool:
        """Reads and acts on lines until the person leaves. Gives False if SIGTERM ended the chat."""
        with logging_to(Output(View())):  # shows the warning about a damaged history
            last = self._peer.last_job() if from_last else None
        self._note(f"{self._peer.agent.address}. /help lists the commands, and Ctrl-D leaves.")
        skills = asyncio.create_task(self._learn_skills())
        try:
            if last:
                self._note(f"Going on from: {last.title or last.handle}")
                self.choices = replace(self.choices, conversation=last.conversation)
            if self.choices.conversation:
                await self._show_last_turns(self.choices.conversation)
            if last and last.state in OPEN_STATES:
                await self._send(ResultRequest(JobRef(last.handle)))
            while not self._interrupts.is_terminated:
                self._interrupts.reset()
                draft, self._draft = self._draft, ""
                typing = asyncio.create_task(self._editor.prompt(self._label(), draft))
                if not await self._interrupts.race(typing):
                    await asyncio.wait([typing])
                elif typed := typing.result().strip():
                    try:
                        await self._take(typed)
                    except BridgeError as error:
                        self._note(f"error: {error}", "red")
                    self._console.print()
        except EOFError:
            pass
        finally:
            skills.cancel()
        return not self._interrupts.is_terminated

    async def _show_last_turns(self, conversation: str) -> None:
        with suppress(BridgeError):  # the conversation is new, or the first prompt will say what is wrong
            request = TranscriptRequest(JobRef(), limit=SHOWN_JOBS, conversation=conversation)
            text = MarkdownStream(self._console)
            text.add(expect(Transcript, await self._peer.client.request(request)).text)
            self._console.print(SegmentLines(text.take_all()[-SHOWN_LINES:], new_lines=True))

    async def _learn_skills(self) -> None:
        with suppress(BridgeError):  # the first prompt will say what is wrong
            self._meanings |= {**await self._peer.client.skills(), **self._meanings}

    def _label(self) -> str:
        parts = [self.choices.mode, *(f"+{path.name}" for path in self._files), self._asking and "answer"]
        return "".join(f"{part} " for part in parts if part)

    async def _take(self, typed: str) -> None:
        match typed.split(maxsplit=2):
            case ["/quit" | "/exit"]:
                raise EOFError
            case ["/help"]:
                listed = "\n".join(f"{usage:31} {meaning}" for usage, meaning in COMMANDS.values())
                self._console.print(Text(f"{listed}\n\n{_KEYS}"))
            case ["/jobs" | "/list"]:
                print_table(self._console, await list_jobs(self._peer, ListRequest(0, LISTED_JOBS)))
            case ["/attach" | "/file" as command, *rest] if not (rest and is_handle(rest[0])):
                self._attach(typed.removeprefix(command).strip())
            case ["/new"]:
                with suppress(BadInput):  # the host refuses this unless it serves a named session
                    await self._peer.client.request(PlainRequest("new"))
                self._start_afresh()
            case ["/status" | "/transcript" | "/delete" as command] if self._handle:
                await self._prompt(f"{command} {self._handle}", self.choices)
            case ["/wrap-up", value] if value.lower() in ("on", "off"):
                self.choices = replace(self.choices, wrap_up=value.lower() == "on")
                self._note(f"From now on wrap-up is {value.lower()}.")
            case [command, value, *prompt] if command in _STICKY and value.lower() == "off":
                cleared = self.choices.without(_STICKY[command])
                if prompt:
                    await self._prompt(prompt[0], cleared)
                else:
                    self.choices = cleared
                    self._note(f"From now on the host decides the {command[1:]}.")
            case [command, value] if name := _STICKY.get(command):
                chosen = getattr(read_command(f"{typed} prompt", signed=True), name)
                self.choices = replace(self.choices, **{name: chosen})
                self._note(f"From now on the {command[1:]} is {value}.")
            case [command, value] if command in _FOR_ONE_PROMPT and value.lower() == "off":
                self._note(f"{command} holds for one prompt only, so it is off already.")
            case _:
                await self._prompt(typed, self.choices)

    def _start_afresh(self) -> None:
        self.choices, self._asking, self._handle = replace(self.choices, conversation=None), None, None
        self._note("The next prompt starts a new conversation.")

    def _attach(self, names: str) -> None:
        if names.lower() == "off" and not Path(names).is_file():
            names = ""
        try:
            # A path with spaces may be typed plainly, or quoted as a terminal does for a dropped file.
            words = [names] if Path(names).expanduser().is_file() else shlex.split(names)
            paths = tuple(Path(name).expanduser() for name in words)
        except (ValueError, OSError, RuntimeError) as error:
            raise BadInput(f"That is no path: {error}") from None
        checked_uploads((*self._files, *paths))
        self._files = (*self._files, *paths) if paths else ()
        self._note(f"The next prompt takes: {', '.join(path.name for path in self._files) or 'no files'}")

    async def _prompt(self, typed: str, choices: Choices) -> None:
        request = read_command(typed, signed=True)
        if isinstance(request, str):
            self._console.print(Text(escape_controls(request)))
        elif self._asking and request == RunRequest(typed):
            await self._send(RunRequest(reply=Reply(typed, handle=self._asking)))
        elif isinstance(request, RunRequest) and request.detach:  # in this conversation it would block the chat
            await self._send(replace(choices, conversation=None).applied_to(request))
        else:
            await self._send(choices.applied_to(request))

    async def _send(self, request: Request) -> None:
        view = View(may_ask=True, command=None)
        output = Output(view, keyboard=self._editor)
        files = self._files if isinstance(request, RunRequest) else ()
        call = JobCall(self._peer, output, request, files, self._out_dir, ends_questions=True)

        async def made() -> Call:
            return call

        typing = Steerer(call, output, self._interrupts.press)
        try:
            with logging_to(output), without_echo(sys.stdin.fileno()):
                async with typing:
                    end = await run_call(made, output, self._interrupts)
        finally:
            view.screen.close()
        output.show(end)
        self._draft = typing.unsent
        if isinstance(request, DeleteRequest) and end.outcome == "answer" and request.job.handle == self._handle:
            self._start_afresh()
        if files and end.handle and end.outcome != "refused":
            self._files = ()
        if end.conversation and end.outcome not in ("detached", "refused"):
            self.choices = replace(self.choices, conversation=end.conversation)
            self._handle, self._asking = end.handle, end.handle if end.outcome == "question" else None

    def _note(self, text: str, style: str = "dim") -> None:
        self._console.print(lines.note(text, style))
