"""A result or an error as a Neuron's reply, and back."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Annotated, assert_never

from msgspec import to_builtins
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from cosmo_deerflow.errors import BridgeError, Forbidden, error_for, first_problem, one_line
from cosmo_deerflow.model import files, json_text, questions
from cosmo_deerflow.model.files import File
from cosmo_deerflow.model.json_object import Json
from cosmo_deerflow.model.requests import (
    DeleteRequest,
    FileRequest,
    ListRequest,
    PlainRequest,
    Request,
    RunRequest,
    StatusRequest,
    SteerRequest,
    StopRequest,
    TranscriptRequest,
)
from cosmo_deerflow.model.results import (
    Answer,
    Data,
    Detached,
    Evidence,
    FileInfo,
    FilePiece,
    JobIds,
    JobInfo,
    JobPage,
    JobStatus,
    Notice,
    Result,
    Source,
    Stopped,
    TextPiece,
    Transcript,
)
from cosmo_deerflow.model.steering import StopReason, early_note
from cosmo_deerflow.usage import Usage

_IDS = TypeAdapter(JobIds)


class _Part(BaseModel):
    """A part of a reply. Its validator is built on first use, since a command reads few of them."""

    model_config = ConfigDict(defer_build=True)


class _Artifact(_Part):
    """A file in `artifacts`."""

    filename: str
    size: int
    content: Annotated[bytes, BeforeValidator(lambda text: files.decoded("artifact", text))] | None = None
    offset: int | None = None
    etag: str | None = None


class _Meta(_Part):
    """An output's `meta`, or a question's `context`."""

    title: str | None = None
    usage: Usage = Usage()
    total_usage: Usage = Usage()
    artifacts: list[_Artifact] = []
    missing_files: tuple[str, ...] = ()
    sources: tuple[Source, ...] = ()
    unanswered_questions: tuple[str, ...] = ()
    omitted_sources: int = 0
    partial: bool = False
    stop_reason: StopReason | None = None
    evidence: tuple[Evidence, ...] | None = None
    tool_errors: tuple[str, ...] = ()
    presented: tuple[FileInfo, ...] = ()
    exact_data: str | None = None
    stopped: bool = False
    offset: int = 0
    size: int = 0
    names: tuple[str, ...] = Field((), alias="files")
    jobs: tuple[JobInfo, ...] = ()


class _JobFacts(_Part):
    """What an ERROR says of its job."""

    handle: str | None = None
    conversation: str | None = None
    usage: Usage | None = None


@cache
def _status() -> TypeAdapter[JobStatus]:
    return TypeAdapter(JobStatus)


def write_file(file: File) -> Json:
    piece: Json = {} if file.offset is None else {"offset": file.offset, "etag": file.etag}
    content: Json = {} if file.data is None else {"content": files.encoded(file.data)}
    return {"filename": file.filename, "size": file.size, **piece, **content}


def read_file(artifact: object) -> File:
    """The file in one of `artifacts`. Raises ValidationError, or BadInput for bad base64."""
    return _file(_Artifact.model_validate(artifact))


def _file(artifact: _Artifact) -> File:
    return File(artifact.filename, artifact.size, artifact.content, artifact.offset, artifact.etag)


def write_result(result: Result) -> Json:
    """`result` as a Neuron's output, or as the clarification marker if it is a question."""
    match result:
        case Answer():
            return _write_answer(result)
        case Detached(ids):
            return {"response": ids.handle, "meta": asdict(ids)}
        case Stopped(ids, stopped, usage):
            meta = (asdict(ids) if ids else {}) | {"usage": usage.as_json(), "total_usage": usage.as_json()}
            text = "The run is stopped." if stopped else "The run had already finished."
            return {"response": text, "meta": meta | {"stopped": stopped}}
        case TextPiece(ids, text, offset, size, names):
            return {"response": text, "meta": asdict(ids) | {"size": size, "offset": offset, "files": list(names)}}
        case FilePiece(ids, file):
            return {"response": "", "meta": asdict(ids) | {"artifacts": [write_file(file)]}}
        case JobPage(jobs):
            lines = "\n".join(map(_job_line, jobs))
            return {"response": lines or "No jobs.", "meta": {"jobs": [asdict(job) for job in jobs]}}
        case JobStatus():
            return {"response": status_text(result), "meta": {"job": status_json(result)}}
        case Transcript(text, offset, size, presented):
            return {
                "response": text,
                "meta": {"size": size, "offset": offset, "presented": list(map(asdict, presented))},
            }
        case Notice(text, facts):
            return {"response": text, "meta": facts}
        case _:
            assert_never(result)


def status_json(job: JobStatus) -> Json:
    written: Json = _status().dump_python(job, mode="json")
    return written


def status_text(job: JobStatus) -> str:
    marks, lines = {None: "no result", False: "ok", True: "failed"}, [_job_line(job)]
    lines += [early_note(job.stop_reason)] if job.stop_reason else []
    lines += [f"Error {job.error.code}: {job.error.message}"] if job.error else []
    lines += [f"Question: {questions.render(job.question)}"] if job.question else []
    lines += (f"File: {one_line(f.filename)}" + f" ({f.size} bytes)" * (f.size is not None) for f in job.files)
    lines += [f"Earlier tool calls: {job.omitted_calls}"] if job.omitted_calls else []
    for call in job.tool_calls:
        lines.append(
            f"Tool call: {one_line(f'{call.name} {json_text.to_text(call.input)}', 160)} ({marks[call.is_error]})"
        )
    return "\n".join(lines)


def _job_line(job: JobInfo) -> str:
    parts = [job.id, job.state, job.updated_at, f"{job.tokens} tokens", job.caller, job.handle, job.key, job.title]
    return "  ".join(one_line(part, 100) for part in parts if part)


def _write_answer(answer: Answer) -> Json:
    meta: Json = _IDS.dump_python(answer.ids) | {
        "title": answer.title,
        "stop_reason": answer.stop_reason,
        "tool_errors": list(answer.tool_errors),
        **({} if answer.evidence is None else {"evidence": list(map(asdict, answer.evidence))}),
        "usage": answer.usage.as_json(),
        "total_usage": answer.total_usage.as_json(),
        "artifacts": list(map(write_file, answer.files)),
        "sources": to_builtins(list(answer.sources)),
    }
    if answer.missing_files:
        meta["missing_files"] = list(answer.missing_files)
    if answer.unanswered:
        meta["unanswered_questions"] = list(answer.unanswered)
    if answer.is_partial:
        meta["partial"] = True
    if answer.omitted_sources:
        meta["omitted_sources"] = answer.omitted_sources
    if question := answer.question:
        context = questions.structure(question) | meta | {"response": answer.text}
        return {"__clarification__": True, "question": question.question, "context": context}
    if answer.data and answer.data.exact:
        meta["exact_data"] = answer.data.exact
    return {"response": answer.text, "meta": meta, **({"data": answer.data.value} if answer.data else {})}


def read_result(request: Request, reply: Mapping[str, JsonValue]) -> Result:
    """DeerFlow's reply to `request`: an output, or a CLARIFICATION's payload."""
    if reply.get("refused_by") == "policy":
        raise Forbidden(f"Refused by policy: {reply.get('error')}")
    raw = reply.get("context" if "question" in reply else "meta")
    if not isinstance(raw, dict):
        raise BridgeError("The Neuron's reply is not DeerFlow's: it has no meta")
    try:
        return _read_result(request, reply, raw)
    except ValidationError as error:
        raise BridgeError(f"The Neuron's reply is not DeerFlow's: {first_problem(error)}") from None


def _read_result(request: Request, reply: Mapping[str, JsonValue], raw: Json) -> Result:
    text = str((raw if "question" in reply else reply).get("response") or "")
    if isinstance(request, PlainRequest | SteerRequest | DeleteRequest):
        return Notice(text, raw)
    if isinstance(request, StatusRequest):
        return _status().validate_python(raw.get("job"))
    meta = _Meta.model_validate(raw)
    if isinstance(request, TranscriptRequest):
        return Transcript(text, meta.offset, meta.size, meta.presented)
    if isinstance(request, ListRequest):
        return JobPage(meta.jobs)
    if isinstance(request, StopRequest):
        return Stopped(_IDS.validate_python(raw) if "handle" in raw else None, meta.stopped, meta.total_usage)
    ids, found = _IDS.validate_python(raw), tuple(map(_file, meta.artifacts))
    if isinstance(request, FileRequest):
        return FilePiece(ids, found[0]) if found else TextPiece(ids, text, meta.offset, meta.size, meta.names)
    if isinstance(request, RunRequest) and request.detach:
        return Detached(ids)
    return Answer(
        ids,
        text,
        question=questions.from_payload(dict(reply)) if "question" in reply else None,
        data=Data(reply["data"], meta.exact_data) if "data" in reply else None,
        title=meta.title,
        usage=meta.usage,
        total_usage=meta.total_usage,
        files=found,
        missing_files=meta.missing_files,
        sources=meta.sources,
        unanswered=meta.unanswered_questions,
        stop_reason=meta.stop_reason,
        evidence=meta.evidence,
        tool_errors=meta.tool_errors,
        is_partial=meta.partial,
        omitted_sources=meta.omitted_sources,
    )


def write_error(error: BridgeError) -> Json:
    """The error marker. A stock Axon passes on only the code, the message and `recoverable`."""
    facts = _JobFacts(handle=error.handle, conversation=error.conversation, usage=error.usage)
    fields: Json = {"code": error.wire_code, "message": error.message, "recoverable": error.recoverable}
    return {"__error__": True} | fields | facts.model_dump(exclude_none=True)


def read_error(payload: Mapping[str, JsonValue]) -> BridgeError:
    """The error in any Neuron's ERROR."""
    code = str(payload.get("code") or BridgeError.code)
    message = str(payload.get("message") or f"The Neuron failed with {code}")
    error = error_for(code, message, bool(payload.get("recoverable")))
    with suppress(ValidationError):  # another Neuron may use these fields differently
        facts = _JobFacts.model_validate(payload)
        error.handle, error.conversation, error.usage = facts.handle, facts.conversation, facts.usage
    return error
