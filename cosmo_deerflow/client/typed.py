"""A job's data as the caller's own type, and the follow-up for data that the type refuses."""

from dataclasses import replace
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from cosmo_deerflow import schemas
from cosmo_deerflow.client.results import JobResult, T
from cosmo_deerflow.errors import one_line
from cosmo_deerflow.model import ids, json_text
from cosmo_deerflow.model.requests import EvidenceMode, RunRequest, Schema
from cosmo_deerflow.model.results import Answer, Data

MAX_QUOTED_CHARS = 4000  # of the data that a follow-up is about
PROBLEMS_TOLD = 10


class _Generator(GenerateJsonSchema):
    """A schema generator that gives a NaiveDatetime no format: `date-time` needs an offset, which the type refuses."""

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "examples": ["2026-03-01T09:30:00"]}
        return super().datetime_schema(schema)


def schema_of(output: TypeAdapter[Any]) -> Schema:
    return output.json_schema(schema_generator=_Generator)


def validated(output: TypeAdapter[Any] | None, data: Data | None) -> object:
    """`data` as the type `output`. Raises ValidationError.

    Exact data is parsed here, since pydantic's JSON parser would round a long number, even for a Decimal.
    """
    if data and data.exact:
        exact = json_text.parse(data.exact)
        return output.validate_python(exact, strict=False) if output else exact
    if output:
        return output.validate_json(data.text if data else "null")
    return data and data.value


def repair_request(
    terms: RunRequest, schema: Schema | None, answer: Answer, error: ValidationError
) -> RunRequest | None:
    """The follow-up that asks for better data, or None if there is no data or no budget is left.

    It quotes the data, since the conversation may have gone on.
    """
    left = terms.token_budget and terms.token_budget - answer.total_usage.total_tokens
    if answer.data is None or (left is not None and left <= 0):
        return None
    problems = (
        f"at {'.'.join(['$', *map(str, problem['loc'])])}: {one_line(problem['msg'], 300)}"
        for problem in error.errors()[:PROBLEMS_TOLD]
    )
    return RunRequest(
        schemas.correction("; ".join(problems), f"Your answer {one_line(answer.data.text, MAX_QUOTED_CHARS)}"),
        conversation=answer.ids.conversation,
        user=terms.user,
        mode=terms.mode,
        model=terms.model,
        assistant=terms.assistant,
        key=str(UUID(ids.digest("validate", answer.ids.handle), version=4)),  # as secret as the handle
        token_budget=left,
        output_schema=schema,
        evidence=terms.evidence or _mode_of(answer),
    )


def _mode_of(answer: Answer) -> EvidenceMode | None:
    """The strictest evidence mode that the job may have had, for a caller who did not start it."""
    if answer.evidence is None:
        return None
    return "require" if all(entry.status == "quoted" for entry in answer.evidence) else "report"


def merged(first: JobResult[None], repair: JobResult[T]) -> JobResult[T]:
    """The repair's result with the first job's names, cost, files and sources, since the caller asked for one job."""
    files = first.files | repair.files
    return replace(
        repair,
        handle=first.handle,
        job_id=first.job_id,
        usage=first.usage + repair.usage,
        files=files,
        stop_reason=first.stop_reason or repair.stop_reason,
        tool_errors=tuple(dict.fromkeys(first.tool_errors + repair.tool_errors)),
        unanswered_questions=first.unanswered_questions + repair.unanswered_questions,
        missing_files=tuple(
            name for name in dict.fromkeys(first.missing_files + repair.missing_files) if name not in files
        ),
        sources=tuple({source.url: source for source in first.sources + repair.sources}.values()),
    )
