"""A prompt for a Synadia agent that is not DeerFlow, which has no handles, and asks within the stream."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import JsonValue, ValidationError
from synadia_ai.agents import Attachment, Envelope

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.call import Call, CallState, end_after
from cosmo_deerflow.cli.terminal.output import Output
from cosmo_deerflow.cli.terminal.records import End
from cosmo_deerflow.client import ResultFile
from cosmo_deerflow.client.uploads import checked_uploads, inline_bytes
from cosmo_deerflow.errors import BridgeError
from cosmo_deerflow.model import events
from cosmo_deerflow.model.files import File, decoded
from cosmo_deerflow.synadia.chunks import question_of
from cosmo_deerflow.synadia.remote import ChunkStream, RemoteAgent
from cosmo_deerflow.synapse import signals
from cosmo_deerflow.synapse.signals import Asked


class AgentCall(Call):
    """One prompt for any Synadia agent."""

    def __init__(
        self, agent: RemoteAgent, output: Output, envelope: Envelope, files: Sequence[Path], out_dir: Path
    ) -> None:
        super().__init__(output, out_dir)
        self._agent = agent
        self._envelope = envelope
        self._files = files
        self._stream: ChunkStream | None = None
        self._saved = 0  # how many of the stream's attachments are saved

    async def run(self) -> End:
        try:
            async with self._agent.prompt(self._with_files()) as self._stream:
                self.state = CallState.SENT
                try:
                    return await self._converse(self._stream)
                except BridgeError:
                    await self._save_attachments(self._stream)
                    raise
        except BridgeError as error:
            return end_after(error)

    async def stop(self) -> End:
        if not (self._stream and self._agent.is_ours):
            return self.left()
        await self._stream.withdraw()
        return End(outcome="interrupted", reason="The agent was told to stop.")

    def left(self) -> End:
        if self.state is CallState.UNSENT:
            return End(outcome="interrupted", reason="Nothing was sent.")
        return End(outcome="interrupted", reason="This agent has no way to stop a prompt, so it may go on.")

    def _with_files(self) -> Envelope:
        uploads = checked_uploads(self._files)
        if uploads and inline_bytes(uploads) > self._agent.room(self._envelope):
            raise self._agent.too_large("The files are").then("Send smaller ones")
        attachments = [Attachment.from_bytes(upload.name, upload.attachment().data) for upload in uploads]
        return self._envelope.model_copy(update={"attachments": attachments or None})

    async def _converse(self, stream: ChunkStream) -> End:
        async def show(happened: Sequence[events.Event]) -> None:
            for event in happened:
                self._show(event)

        async def ask(asked: Asked) -> str | None:
            await self._save_attachments(stream)
            return await self._ask(question_of(asked))

        if not isinstance(ending := await stream.converse(ask, show), signals.Output):
            return End(outcome="question")
        output = ending.value if isinstance(ending.value, dict) else {}
        meta, end = output.get("meta"), End(outcome="answer", answer=str(output.get("response", "")))
        await self._save_attachments(stream)
        for name in _left_out(meta):
            self._show(events.Status(f"The file {name} is too large to be sent here"))
        if rest := {name: value for name, value in output.items() if name not in ("response", "meta")}:
            self._show(events.Status(f"output:{json.dumps(rest, ensure_ascii=False)}"))
        with suppress(ValidationError):
            counts = meta.get("total_usage") or meta.get("usage") if isinstance(meta, dict) else None
            end.usage = usage if (usage := records.Usage.model_validate(counts)).total_tokens else None
        return end

    async def _save_attachments(self, stream: ChunkStream) -> None:
        """Saves the responses' attachments that are not saved yet, and those of a query that waits."""
        files, self._saved = stream.reader.files[self._saved :], len(stream.reader.files)
        for attachment in (stream.query and stream.query.attachments) or []:
            data = decoded("file", attachment.content)
            files.append(File(attachment.filename, len(data), data))
        await self._save(map(ResultFile.of, files))


def _left_out(meta: JsonValue) -> list[str]:
    artifacts = meta.get("artifacts") if isinstance(meta, dict) else None
    listed = [one for one in artifacts if isinstance(one, dict)] if isinstance(artifacts, list) else []
    return [str(one["filename"]) for one in listed if "filename" in one and "content" not in one]
