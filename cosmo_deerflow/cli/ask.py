"""`cosmo-deerflow ask`."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import IO, Any, get_args

import click
from synadia_ai.agents import Envelope

from cosmo_deerflow.cli.flags import settings_from
from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.agent_call import AgentCall
from cosmo_deerflow.cli.terminal.call import Call, CallState
from cosmo_deerflow.cli.terminal.history import now
from cosmo_deerflow.cli.terminal.job_call import JobCall
from cosmo_deerflow.cli.terminal.lifetime import Interrupts, run_call
from cosmo_deerflow.cli.terminal.listing import OPEN_STATES, refreshed
from cosmo_deerflow.cli.terminal.options import prompt_options, word
from cosmo_deerflow.cli.terminal.output import Output, View, logging_to
from cosmo_deerflow.cli.terminal.peer import Peer, agent_flags, ask_command
from cosmo_deerflow.cli.terminal.prompts import Choices, read_prompt, read_schema
from cosmo_deerflow.client.nats import NatsTransport
from cosmo_deerflow.errors import BadInput, BridgeError
from cosmo_deerflow.model.ids import is_handle
from cosmo_deerflow.model.requests import (
    EvidenceMode,
    JobRef,
    JobRequest,
    Reply,
    Request,
    ResultRequest,
    RunRequest,
    Schema,
)
from cosmo_deerflow.settings.loading import Settings
from cosmo_deerflow.synadia.commands import read_command

EXIT_CODES: dict[records.Outcome, int] = {
    "answer": 0,
    "detached": 0,
    "failed": 1,
    "refused": 2,
    "question": 3,
    "interrupted": 130,
}
_NO_HANDLE = "--"  # the value of a bare --result
# These commands name no job here, and are for the one that --key, --last or --result names.
_FOR_THE_JOB = re.compile(r"\s*/(?:(?:stop|status|finish|transcript|delete)\s*$|steer\s)")
_FOR_ANY_AGENT = ("mode", "model", "assistant")


@dataclass(frozen=True, slots=True)
class Order:
    """What the command line asks for. With `job` or `is_last`, it is about a job that exists."""

    prompt: str
    choices: Choices
    job: JobRef | None
    is_last: bool
    files: tuple[Path, ...]
    out_dir: Path

    async def call(self, peer: Peer, output: Output) -> Call:
        if peer.agent.takes_input:
            return JobCall(peer, output, await self._request(peer), self.files, self.out_dir)
        given = self.choices.given()
        if self.job or self.is_last or set(given) - set(_FOR_ANY_AGENT):
            why = "runs an older release" if peer.agent.is_deerflow else "is not DeerFlow"
            flags = "--detach, --result, --continue, --last, --key, --budget, --wrap-up, --schema or --evidence"
            raise BadInput(f"{peer.agent.address} {why}, so it has no {flags}")
        envelope = Envelope(prompt=self.prompt, **{name: getattr(self.choices, name) for name in given})
        return AgentCall(peer.agent, output, envelope, self.files, self.out_dir)

    async def _request(self, peer: Peer) -> Request | str:
        job, choices = self.job, self.choices
        last = peer.last_job() if self.is_last else None
        if _FOR_THE_JOB.match(self.prompt) and (last or job or choices.key):
            named = JobRef(last.handle) if last else job or JobRef(key=choices.key)
            command = read_command(f"/key any {self.prompt}", signed=True)
            return replace(command, job=named) if isinstance(command, JobRequest) else command
        if last and self.prompt and not last.question:
            if (await refreshed(peer, last)).state in OPEN_STATES:  # PROMPT would answer what nobody has seen
                raise BadInput("The last job is still running, or asks a question: see it first, with --last alone")
            choices = replace(choices, conversation=last.conversation)
        elif last:
            job = JobRef(last.handle)
        if job is None:
            request = read_command(self.prompt, signed=True)  # the client makes any key fit an unsigned caller
            if self.files and not isinstance(request, RunRequest):
                raise BadInput("That command takes no --file")
            return request if isinstance(request, str) else choices.applied_to(request)
        if choices.given():
            raise BadInput("The last job takes no such options now: it can only be followed, or its question answered")
        return (
            RunRequest(reply=Reply(self.prompt, handle=job.handle), key=job.key) if self.prompt else ResultRequest(job)
        )


def _schema(ctx: click.Context, param: click.Parameter, value: str | None) -> Schema | None:
    try:
        return None if value is None else read_schema(value)
    except BadInput as error:
        raise click.BadParameter(error.message) from None


@click.command()
@click.argument("words", metavar="[PROMPT] [-]", nargs=-1)
@prompt_options
@click.option("--key", metavar="TEXT", callback=word, help="Name the job: asking again joins it, and pays nothing.")
@click.option(
    "--schema", "output_schema", metavar="FILE|JSON", callback=_schema, help="Answer with JSON that fits this schema."
)
@click.option(
    "--evidence",
    type=click.Choice(get_args(EvidenceMode), case_sensitive=False),
    help="With --schema: check a quote for each field.",
)
@click.option("--detach", is_flag=True, help="Print the job's handle at once, and leave it running.")
@click.option(
    "--result",
    metavar="[HANDLE]",
    is_flag=False,
    flag_value=_NO_HANDLE,
    callback=word,
    help="Follow this job, or that of --key. A PROMPT answers its question.",
)
@click.option("--last", is_flag=True, help="Follow your last job. A PROMPT answers it, or goes on with it.")
@click.option("--json", "as_json", is_flag=True, help="Print the run's records as JSON Lines.")
@click.option("--record", type=click.Path(path_type=Path), help="Write the records to this new file, for `replay`.")
@agent_flags
def ask(
    words: tuple[str, ...],
    files: tuple[Path, ...],
    result: str | None,
    last: bool,
    out_dir: Path,
    as_json: bool,
    record: Path | None,
    **flags: Any,
) -> int:
    """Send PROMPT, with what is piped in, to DeerFlow or to any Synadia agent, and show the run.

    Piped, it prints the whole answer alone, or nothing. Ctrl-C stops the run. The PROMPT /stop, /status,
    /steer TEXT, /finish, /transcript or /delete is for the job of --key or --last.

    Exit status: 0 answer, 1 failure, 2 usage, 3 a question is open, 130 Ctrl-C.
    """
    # These are not read as settings, since a host's defaults in a shared config file are not this caller's choices.
    choices = Choices(**{field.name: flags.pop(field.name) for field in fields(Choices)})
    if choices.key and result not in (None, _NO_HANDLE) and not is_handle(str(result)):
        words, result = (str(result), *words), _NO_HANDLE  # in `--key K --result yes`, that is the answer
    if words == ("/result",) and (choices.key or last):
        words = ()
    job = _named_job(result, choices, last, has_prompt=bool(words))
    if not words and (files or not (job or last)):
        raise click.UsageError("Give a PROMPT, or - to read it from stdin")
    settings = settings_from(flags)
    prompt = read_prompt(words, takes_stdin=_takes_stdin(" ".join(words))) if words else ""
    order = Order(prompt, Choices() if job else choices, job, last, files, out_dir)
    view = View(as_json=as_json, may_ask=True, command=ask_command(flags))
    with _created(record) as file:
        output = Output(view, file)
        time = now().isoformat(timespec="seconds")
        output.show(records.Start(version=records.VERSION, time=time, prompt=prompt, files=[f.name for f in files]))
        try:
            with logging_to(output):
                end, was_sent = asyncio.run(_run(settings, order, output))
        finally:
            view.screen.close()
        output.show(end)
    if record and (end.outcome == "refused" or not was_sent):  # so that the same command can be given again
        record.unlink(missing_ok=True)
    elif output.recording_error:
        raise BridgeError(f"The record {record} is incomplete: {output.recording_error}")
    return EXIT_CODES[end.outcome]


def _named_job(result: str | None, choices: Choices, last: bool, *, has_prompt: bool) -> JobRef | None:
    handle = None if result == _NO_HANDLE else result
    if last and (handle or choices.conversation or (choices.key and not has_prompt)):
        raise click.UsageError("--last cannot go with a HANDLE, --continue or the --key of another job")
    if last or not (result or (choices.key and not has_prompt)):
        return None
    if (handle is None) == (choices.key is None):
        raise click.UsageError("--result needs a HANDLE or --key, and not both")
    if set(choices.given()) - {"key"}:
        flags = "--continue, --detach, --mode, --model, --assistant, --budget, --wrap-up, --schema or --evidence"
        raise click.UsageError(f"--result, or --key with no PROMPT, cannot go with {flags}")
    return JobRef(handle, choices.key)


def _takes_stdin(text: str) -> bool:
    """Whether stdin is read. A command such as `/stop HANDLE` needs none, and may be in a loop that reads it."""
    with suppress(BridgeError):
        return isinstance(read_command(text, signed=True), RunRequest)
    return not _FOR_THE_JOB.match(text)


async def _run(settings: Settings, order: Order, output: Output) -> tuple[records.End, bool]:
    """How the call ended, and whether anything was sent."""
    calls: list[Call] = []

    async def make_call() -> Call:
        output.doing("Finding the agent")
        calls.append(await order.call(await Peer.find(transport), output))
        return calls[0]

    async with aclosing(NatsTransport(settings)) as transport:
        end = await run_call(make_call, output, Interrupts())
    return end, any(call.state is not CallState.UNSENT for call in calls)


@contextmanager
def _created(path: Path | None) -> Iterator[IO[bytes] | None]:
    try:
        file = path.open("xb") if path else None
    except FileExistsError:
        raise click.UsageError(f"--record: {path} exists already: name a new file") from None
    except OSError as error:
        raise click.UsageError(f"--record: {path} cannot be written: {error.strerror}") from None
    try:
        yield file
    finally:
        if file:
            with suppress(OSError):  # closing fails only after a failed write, which is reported
                file.close()
