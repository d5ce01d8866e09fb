"""A Neuron's events and output as chunks."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Any, assert_never

from pydantic import BaseModel, TypeAdapter, ValidationError

from cosmo_deerflow.errors import one_line
from cosmo_deerflow.model import events
from cosmo_deerflow.model.events import MESSAGE_SEPARATOR, Event
from cosmo_deerflow.synadia.reply import Reply
from cosmo_deerflow.synadia.translator import Translator


class _Artifact(BaseModel):
    filename: str
    size: int | None = None
    content: str | None = None
    offset: int | None = None  # set on a piece of a file
    etag: str | None = None


_ARTIFACTS = TypeAdapter(list[_Artifact])


def _artifacts(raw: object) -> list[_Artifact]:
    try:
        return _ARTIFACTS.validate_python(raw)
    except ValidationError:
        return []  # another Neuron's meaning of the word


class ChunkWriter:
    """Serves one prompt, across its questions. Deltas are a preview: the output's `response` decides."""

    def __init__(self, reply: Reply, translator: Translator, tool_outputs: bool) -> None:
        self.handle = ""
        self._reply = reply
        self._translator = translator
        self._tool_outputs = tool_outputs
        self._text: list[str] = []
        self._run_starts_at = 0  # in `_text`
        self._separate = False
        self._has_hole = False
        self._usage: dict[str, Counter[str]] = {"usage": Counter()}

    def lost_signals(self) -> None:
        self._has_hole = True

    async def event(self, event: Event) -> None:
        status = self._reply.status
        match event:
            case events.Text(delta):
                if not self._has_hole:
                    await self._say(delta)
            case events.RunStarted():
                self.handle = event.handle
                self._separate, self._run_starts_at = bool(self._text), len(self._text) + bool(self._text)
                await status("run", {"handle": event.handle, "conversation": event.conversation})
            case events.Queued():
                await status("queued")
            case events.Retry():
                await status("retry")
            case events.ToolCall():
                await status("tool_use", {"id": event.id, "name": event.name, "input": event.input})
            case events.ToolResult(call_id, _, is_error, output):
                shown = {"output": output} if self._tool_outputs and output is not None else {}
                await status("tool_result", {"tool_use_id": call_id, "is_error": is_error} | shown)
            case events.Plan():
                await status("plan", {"steps": event.steps})
            case events.Subagent():
                await status("subagent", asdict(event))
            case events.Status(line):
                await status(line)
            case events.Reasoning() | events.Keepalive() | events.UsageUpdate() | events.FileSoFar():
                pass
            case _:
                assert_never(event)

    async def output(self, output: Any) -> None:
        response = output.get("response") if isinstance(output, dict) else None
        if not isinstance(response, str):
            await self._complete(json.dumps(output, ensure_ascii=False, default=str))
            return
        await self._complete(response)
        await self.results(output.get("meta"))

    async def results(self, meta: object) -> None:
        """The files and the token counts of an output's `meta`, or of a question's `context`."""
        if not isinstance(meta, dict):
            return
        for key in ("usage", "total_usage"):
            if isinstance(counts := meta.get(key), dict):
                self._usage.setdefault(key, Counter()).update({k: n for k, n in counts.items() if type(n) is int})
        for artifact in _artifacts(meta.get("artifacts") or []):
            await self._file(artifact, str(meta.get("handle") or ""))
        for name in meta["missing_files"] if isinstance(meta.get("missing_files"), list) else []:
            await self._reply.status("missing_file", {"filename": name})
            await self._note(f"The file {one_line(str(name))} was presented, but does not exist.")

    async def finish(self) -> None:
        await self._reply.finish({key: dict(counts) for key, counts in self._usage.items()})

    async def _complete(self, response: str) -> None:
        sent = "".join(self._text[self._run_starts_at :])
        if sent.endswith(response) and not (self._has_hole and sent != response):
            return
        if response.startswith(sent):
            await self._say(response[len(sent) :])
        else:
            await self._reply.status("retry")
            await self._note(response)

    async def _file(self, artifact: _Artifact, handle: str) -> None:
        if artifact.offset is not None:
            await self._reply.status("file", artifact.model_dump(exclude={"content"}))
        if artifact.content is not None and await self._reply.file(artifact.filename, artifact.content):
            return
        await self._reply.status("file", {"filename": artifact.filename, "size": artifact.size})
        how = self._translator.how_to_fetch(handle, artifact.filename)
        await self._note(
            f"The file {one_line(artifact.filename)} ({artifact.size} bytes) is too large to send here. {how}".rstrip()
        )

    async def _note(self, text: str) -> None:
        self._separate = bool(self._text)
        await self._say(text)

    async def _say(self, text: str) -> None:
        if not text:
            return
        separator = [MESSAGE_SEPARATOR] if self._separate else []
        self._separate = False
        self._text += [*separator, text]
        await self._reply.text("".join([*separator, text]))
