"""What we store in DeerFlow's thread and run metadata, which is our only database.

PATCH merges top-level keys and has no compare-and-set, so each fact has a key of its own.
docs/architecture.md describes the format. Its version is `v` in the main record.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from cosmo_deerflow.errors import GatewayError
from cosmo_deerflow.model.questions import Question
from cosmo_deerflow.runs.request import RunOptions

MAIN = "cosmo_deerflow"
# Search matches only plain values, so what is searched for lies beside the records.
SCOPE = "cosmo_deerflow_scope"
SESSION = "cosmo_deerflow_session"
RETIRED = "cosmo_deerflow_retired"
QUESTION = "cosmo_deerflow_question"
FOLLOWED = "cosmo_deerflow_followed"
R = TypeVar("R", bound=BaseModel)


class ThreadRecord(BaseModel):
    v: Literal[1] = 1
    locator: str
    conversation: str
    made: bool = True  # False for a named session's thread that was there before us


class RunRecord(BaseModel):
    v: Literal[1] = 1
    tag: str  # finds the run if the request that started it got no answer
    deadline: float  # Unix time
    choice: RunOptions
    detached: bool = False
    # Where the thread stood before the run, which tells its messages and files from earlier ones.
    after_message: str | None = None
    after_files: int = 0


class EndRecord(BaseModel):
    """The thread as a run left it. Later runs may summarize its messages away."""

    checkpoint_id: str
    files: list[str] = Field(default_factory=list)


class FilesRecord(BaseModel):
    """What a run presented, in a thread that had files before it."""

    files: list[str]


class QuestionRecord(BaseModel):
    """The thread's latest question. It is open while its run is the thread's latest."""

    run_id: str
    question: Question
    choice: RunOptions


class AskRecord(BaseModel):
    """One CLARIFICATION, and how its asker wanted the reply."""

    run_id: str
    finalize: bool
    stream: bool


def end_key(run_id: str) -> str:
    return f"cosmo_deerflow_end_{run_id}"


def files_key(run_id: str) -> str:
    return f"cosmo_deerflow_files_{run_id}"


def ask_flag(ask_id: str) -> str:
    return f"cosmo_deerflow_asked_{ask_id}"


def ask_key(ask_id: str) -> str:
    return f"cosmo_deerflow_ask_{ask_id}"


def read(shape: type[R], metadata: Mapping[str, Any], key: str = MAIN) -> R | None:
    if metadata.get(key) is None:
        return None
    try:
        return shape.model_validate(metadata[key])
    except ValidationError as error:
        raise GatewayError(
            "DeerFlow holds metadata that this release cannot read: upgrade cosmo-deerflow on this host"
        ) from error
