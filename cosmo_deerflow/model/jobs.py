"""A job, the changes that it can take, and the table of moves that they must keep to. No I/O, and no clock.

A host that works on a job owns it, under a lease. A new job, an answer and a retry are `tentative` until their
run starts or the queue takes them: if DeerFlow refuses the run, they are undone, and no event has told of them.
"""

from dataclasses import dataclass
from typing import Literal, assert_never

from msgspec import Struct
from msgspec.structs import replace

from cosmo_deerflow.errors import AlreadyAnswered, BridgeError, error_for, one_line
from cosmo_deerflow.model.ids import Handle
from cosmo_deerflow.model.requests import Caller, EvidenceMode, RunOptions
from cosmo_deerflow.model.results import JobIds, JobState
from cosmo_deerflow.model.steering import MAX_STEER_CHARS, MAX_STEERS, Steering, StopReason
from cosmo_deerflow.model.tool_calls import Chain
from cosmo_deerflow.usage import Usage

MAX_RETRIES = 5
Step = Literal["prompt", "answer", "repair", "resume", "steer"]


@dataclass(frozen=True, slots=True)
class Conversation:
    """A DeerFlow thread, and the `name` by which its caller knows it. A `user` of None is the login."""

    name: str
    locator: str
    user: str | None
    thread_id: str
    since: float = 0  # by DeerFlow's clock. Earlier runs belong to a deleted thread that had this id
    made: bool = True  # False for a named session's thread that was there before us


@dataclass(frozen=True, slots=True)
class Key:
    """A job's key, the fingerprints of its request, and the thread that shows DeerFlow that it is taken."""

    text: str
    fingerprints: tuple[str, ...]
    thread: Conversation
    parts: tuple[str, ...] = ()  # short hashes of the request's parts. An imported job has none


@dataclass(frozen=True, slots=True)
class Failure:
    """An error as it is stored."""

    code: str
    cause: str
    recoverable: bool = False
    is_stop: bool = False
    tool: str | None = None  # a required one that gave no answer. A retry goes back to before its call

    @classmethod
    def of_tool(cls, tool: str, cause: str) -> "Failure":
        return cls("RUN_FAILED", f"The required tool {tool} cannot be reached: {one_line(cause, 300)}", True, tool=tool)

    @classmethod
    def of(cls, error: BridgeError) -> "Failure":
        return cls(error.wire_code, error.message, error.recoverable)

    def error(self) -> BridgeError:
        return error_for(self.code, self.cause, self.recoverable)


STOPPED = Failure("RUN_CANCELLED", "The job was stopped: it was cancelled before it finished", is_stop=True)
MOVED_ON = Failure.of(AlreadyAnswered("That question was already answered, or its conversation has moved on"))


class Run(Struct, frozen=True, omit_defaults=True):
    """One run of a job, as it is planned. DeerFlow keeps a copy as the run's metadata, to outlive the store."""

    tag: str  # the job's id and the run's number. It finds the run if the request that started it got no answer
    deadline: float  # Unix time, by the store's clock
    choice: RunOptions
    job: str = ""
    number: int = 0
    step: Step = "prompt"
    detached: bool = False
    # The job's terms.
    sender: str = ""
    anonymous: bool = False
    budget: int | None = None
    key: str | None = None  # the locator of the key's thread
    typed: bool = False  # it has an output_schema
    evidence: EvidenceMode | None = None
    wrap_up: bool = False
    chain: Chain = Chain()  # DeerFlow is not sent it
    # Where the thread stood before the run, which tells the run's messages and files from earlier ones.
    after_run: str | None = None
    after_checkpoint: str | None = None
    after_message: str | None = None
    after_files: int = 0
    end_checkpoint: str | None = None  # of an imported run, where an earlier release noted it. Its `files` are whole
    # What it takes over from the job's earlier runs.
    lost: tuple[str, ...] = ()  # of a resumption: the runs whose turn it goes on with
    removed: tuple[str, ...] = ()  # and the messages of theirs that it takes back
    files: tuple[str, ...] = ()  # presented so far in this turn, or by the answer that it repairs
    resumes: int = 0
    repairs: int = 0
    retries: int = 0
    told: int = 0  # how many of the job's `steers` the model has been sent, with this run's once that exists
    stop_reason: StopReason | None = None  # why the model has been told to write up
    spent: Usage = Usage()
    lead_spent: Usage = Usage()
    v: Literal[1] = 1


class Job(Struct, frozen=True):
    """What a caller asked for, through all its runs. `run` is the latest, and `run_id` its id once it exists."""

    id: str
    conversation: Conversation
    position: int  # orders the jobs of a conversation
    state: JobState
    run: Run
    created: float
    updated: float
    version: int = 0
    key: Key | None = None
    one_handle: bool = False  # its handle names the job, and not each run
    locator: str | None = None  # for that handle in a named session, whose own anyone can guess: that of its key
    handle_run: str | None = None  # the run that its handle names although a steer has ended it
    run_id: str | None = None
    owner: str | None = None  # names one lease, so a host that takes the job again is another owner
    sent: float | None = None  # the latest time at which the request that starts `run` may have been sent
    tentative: bool = False
    before: "Job | None" = None  # what a tentative job goes back to. A new one has none
    stop: Literal["if_running", "in_any_case"] | None = None  # the second was asked for before the run existed
    stop_error: Failure | None = None  # with which that stop ends it, if it is no caller's
    steers: tuple[Steering, ...] = ()
    followed: bool = False  # someone other than its caller waits for it
    ended_run: str | None = None  # a run whose end a follower has seen, in case its owner's stream has stalled
    usage: Usage = Usage()  # the lead agent's
    total_usage: Usage = Usage()
    strays: tuple[str, ...] = ()  # runs that came too late, and have been counted
    error: Failure | None = None  # of a job that is under way: why it needs its present run
    predecessor: str | None = None
    answers: bool = False  # its prompt answers its predecessor's question
    successor: str | None = None  # the conversation's next job
    answered: bool = False  # its successor answered its question, so its handles lead there

    @property
    def caller(self) -> Caller:
        return Caller(self.run.sender, self.run.anonymous)

    @property
    def is_under_way(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def untold(self) -> tuple[Steering, ...]:
        return self.steers[self.run.told :]

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the model has been told to write up, or is about to be."""
        return self.run.stop_reason or next((one.finish for one in self.untold if one.finish), None)

    def must_go_on(self, asks: bool) -> bool:
        """Whether a run that ended well needs another. An order to finish that comes after the answer needs none."""
        return any(asks or one.text for one in self.untold)

    def has_room_for(self, steering: Steering) -> bool:
        chars = sum(len(one.text) for one in (*self.steers, steering))
        return not steering.text or (len(self.steers) < MAX_STEERS and chars <= MAX_STEER_CHARS)

    @property
    def announced_state(self) -> JobState | None:
        """The state that its latest event told of."""
        return self.state if not self.tentative else self.before.state if self.before else None

    @property
    def ids(self) -> JobIds:
        where = self.conversation
        handle = Handle(
            self.locator or where.locator, (None if self.one_handle else self.handle_run or self.run_id) or self.id
        )
        return JobIds(str(handle), where.name, where.thread_id, self.run_id, self.id)

    def next_run(self, step: Step) -> Run:
        """The run after the present one. A resumption goes on with its turn, and any other begins one."""
        run, number = self.run, self.run.number + 1
        run = replace(run, tag=tag_of(self.id, number), number=number, step=step)
        run = replace(run, spent=self.total_usage, lead_spent=self.usage)
        if step == "resume":
            return replace(run, resumes=run.resumes + 1, lost=(*run.lost, str(self.run_id)))
        run = replace(run, lost=(), removed=())
        if step == "repair":
            return replace(run, repairs=run.repairs + 1)
        return run if step == "steer" else replace(run, files=(), stop_reason=None)

    def runs(self, run_id: str | None) -> bool:
        return self.state == "running" and self.run_id == run_id

    def awaits(self, run: Run) -> bool:
        """Whether a run of this job in DeerFlow is the one that is planned here, or a still later one."""
        return run.number >= self.run.number + bool(self.run_id)

    def may_retry(self, budget: int | None) -> bool:
        """Whether its key, sent again with that token_budget, takes it on."""
        if self.state != "failed" or not self.error or self.successor or self.run.retries >= MAX_RETRIES:
            return False
        if self.error.code == "BUDGET_EXCEEDED":
            return self.run.budget is None or max(self.run.budget, budget or 0) > self.total_usage.total_tokens
        return self.error.recoverable or self.error.code == "RUN_CANCELLED"


def new_job(run: Run, conversation: Conversation, previous: Job | None, key: Key | None, now: float) -> Job:
    """The conversation's next job, with its first run."""
    job = Job(run.job, conversation, 0, "running", run, now, now, key=key, one_handle=key is not None)
    if previous is None:
        return job
    return replace(job, position=previous.position + 1, predecessor=previous.id, answers=run.step == "answer")


def tag_of(job_id: str, number: int) -> str:
    return f"{job_id}.{number}"


@dataclass(frozen=True, slots=True)
class Reopen:
    """An answer, or its key sent again, takes the job on to `run`. `seen` is the job's run when that was decided."""

    seen: Run
    run: Run
    state: Literal["queued", "running"]


@dataclass(frozen=True, slots=True)
class Enqueue:
    """The job waits for any host, and no longer for its owner."""


@dataclass(frozen=True, slots=True)
class Begin:
    """A host has room for the job."""

    deadline: float


@dataclass(frozen=True, slots=True)
class Adopt:
    """A host takes over a job whose lease ended at `lease`. The store checks that it has."""

    lease: float


@dataclass(frozen=True, slots=True)
class Release:
    """The owner leaves the job for any host to adopt, after `delay_s`."""

    delay_s: float = 0


@dataclass(frozen=True, slots=True)
class Send:
    """The request that starts `run` is about to be sent."""

    run: Run


@dataclass(frozen=True, slots=True)
class Start:
    """DeerFlow has the run."""

    run_id: str
    run: Run


@dataclass(frozen=True, slots=True)
class Progress:
    """The job's tokens so far, and the files that its turn has presented."""

    usage: Usage
    total_usage: Usage
    files: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Continue:
    """The run has ended, and another must resume, repair or steer it. If none can, the job fails with `otherwise`."""

    progress: Progress
    step: Literal["resume", "repair", "steer"]
    otherwise: Failure


@dataclass(frozen=True, slots=True)
class End:
    """The run has ended, with an `error`, a question or the whole answer."""

    progress: Progress
    error: Failure | None = None
    asks: bool = False


@dataclass(frozen=True, slots=True)
class Undo:
    """No run can have started, so the job is where it was before, or no job at all."""


@dataclass(frozen=True, slots=True)
class Stop:
    """Anyone ends a job that has no run going. To the owner of a running one, this is a request."""

    error: Failure = STOPPED
    only: JobState | None = None  # the one state in which the job is to be stopped


@dataclass(frozen=True, slots=True)
class Steer:
    """Anyone adds to a job that is under way. To the owner of a running one, this is a request to interrupt it."""

    steering: Steering


@dataclass(frozen=True, slots=True)
class Follow:
    """Someone waits for the job beside its caller, and may have seen the end of the run `ended`."""

    ended: str | None = None


@dataclass(frozen=True, slots=True)
class Succeed:
    """The conversation has a next job, or with None has lost it again. `seen` is as for Reopen."""

    seen: Run
    successor: str | None


@dataclass(frozen=True, slots=True)
class Supersede:
    """The job's successor is no longer tentative, and has `answered` its question or passed it over."""

    answered: bool


@dataclass(frozen=True, slots=True)
class Stray:
    """A start request arrived after it was given up, and its run cost this."""

    run_id: str
    usage: Usage


Change = (
    Reopen | Enqueue | Begin | Adopt | Release | Send | Start | Progress | Continue | End | Undo
    | Stop | Steer | Follow | Succeed | Supersede | Stray
)  # fmt: skip
_OWNERS_ALONE = Enqueue | Release | Send | Start | Progress | Continue | End | Undo
_AT_REST: tuple[JobState, ...] = ("input_required", "completed", "failed", "cancelled", "expired")

MOVES: dict[type[Change], dict[JobState, tuple[JobState | None, ...]]] = {
    Reopen: {"input_required": ("queued", "running"), "failed": ("queued", "running")},
    Enqueue: {"queued": ("queued",)},
    Begin: {"queued": ("running",)},
    Adopt: {"queued": ("queued",), "running": ("running",)},
    Release: {"running": ("running",)},
    Send: {"running": ("running",)},
    Start: {"running": ("running",)},
    Progress: {"running": ("running",)},
    Continue: {"running": ("running",)},
    End: {"running": _AT_REST},
    Undo: {"queued": (None, "input_required", "failed"), "running": (None, "queued", "input_required", "failed")},
    Stop: {"queued": ("cancelled", "expired"), "running": ("running",), "input_required": ("cancelled", "expired")},
    Steer: {"queued": ("queued",), "running": ("running",)},
    Follow: {"running": ("running",)},
    Succeed: {state: (state,) for state in _AT_REST},
    Supersede: {"input_required": ("completed", "expired")},
    Stray: {state: (state,) for state in ("queued", "running", *_AT_REST)},
}
"""For each change, the states that take it, and where it may lead from each. None is no job at all."""


class Refused(Exception):
    """The job, as it now is, cannot take that change. `job` is None if it is gone."""

    def __init__(self, job: Job | None) -> None:
        super().__init__(job.id if job else "")
        self.job = job


class LeaseLost(Refused):
    """The job has another owner, or none."""


def apply(job: Job, change: Change, by: str | None, now: float) -> Job | None:
    """The job after `change`, which the holder of the lease `by` makes. Raises Refused."""
    if isinstance(change, _OWNERS_ALONE) and (by is None or job.owner != by):
        raise LeaseLost(job)
    allowed = MOVES[type(change)].get(job.state)
    if allowed is None or not _fits(job, change, by):
        raise Refused(job)
    moved = _moved(job, change, by, max(now, job.updated + 0.001))  # times only go forward, so they order events
    if (moved.state if moved else None) not in allowed:
        raise Refused(job)
    return moved and replace(moved, version=job.version + 1)


def _fits(job: Job, change: Change, by: str | None) -> bool:
    """What a change asks of a job, beside its state."""
    match change:
        case Reopen(seen) | Succeed(seen, str()):
            return (job.run.number, job.run.retries, job.successor) == (seen.number, seen.retries, None)
        case Begin():
            return job.owner in (None, by)
        case Adopt():
            return job.state == "running" or job.owner is not None
        case Send():
            return job.stop is None and job.run_id is None
        case Continue():
            return job.stop is None and job.run_id is not None
        case End(_, None, asks):
            return job.stop is not None or not job.must_go_on(asks)
        case Steer(steering):
            return job.stop is None and job.has_room_for(steering)
        case Stop(_, only):
            return only in (None, job.state)
        case Undo():
            return job.tentative and job.stop is None
    return True


def _moved(job: Job, change: Change, by: str | None, now: float) -> Job | None:
    match change:
        case Reopen(_, run, state):
            reopened = replace(job, state=state, run=run, run_id=None, owner=by, followed=False, updated=now)
            return replace(reopened, tentative=True, before=job, handle_run=job.handle_run if job.error else None)
        case Enqueue():
            return replace(job, owner=None, one_handle=True, tentative=False, before=None, updated=now)
        case Begin(deadline):
            begun = replace(job, state="running", run=replace(job.run, deadline=deadline), owner=by, updated=now)
            return begun if job.tentative else replace(begun, tentative=True, before=job)
        case Adopt(lease):  # the last owner checked its lease before each request
            return replace(job, owner=by, sent=max(job.sent, lease) if job.sent and job.owner else job.sent)
        case Release():
            return replace(job, owner=None, sent=job.sent and now)
        case Send(run):
            return replace(job, run=run, sent=now)
        case Start(run_id, run):
            return replace(job, run=run, run_id=run_id, sent=None, tentative=False, before=None, updated=now)
        case Progress():
            return _with_progress(job, change, now)
        case Continue(progress, step, otherwise):
            job = _with_progress(job, progress, now)
            handle_run = job.handle_run or (job.run_id if step == "steer" else None)
            return replace(job, run=job.next_run(step), run_id=None, error=otherwise, handle_run=handle_run)
        case End(progress, error, asks):
            is_stopped = job.stop == "in_any_case" or (job.stop and (error or asks))
            return _ended(_with_progress(job, progress, now), job.stop_error or STOPPED if is_stopped else error, asks)
        case Undo():
            return job.before and replace(job.before, total_usage=job.total_usage, strays=job.strays, steers=job.steers)
        case Stop(error) if job.state == "running" and error.tool:
            return job if job.stop else replace(job, stop="in_any_case", stop_error=error)
        case Stop() if job.state == "running":
            return replace(job, stop=job.stop or ("if_running" if job.run_id else "in_any_case"), stop_error=None)
        case Stop(error):
            return _ended(replace(job, updated=now), error)
        case Steer(steering):
            if job.untold[-1:] == (steering,) or (steering.finish and job.stop_reason):  # it was sent twice
                return job
            lost = (Steering(),) * (job.run.told - len(job.steers))  # with an earlier store
            return replace(job, steers=(*job.steers, *lost, steering))
        case Follow(ended):
            return replace(job, followed=True, ended_run=ended or job.ended_run)
        case Succeed(_, successor):
            return replace(job, successor=successor)
        case Supersede(answered):
            return _ended(replace(job, answered=answered, updated=now), None if answered else MOVED_ON)
        case Stray(run_id, usage):
            if run_id in job.strays:
                return job
            job = replace(job, run=replace(job.run, spent=job.run.spent + usage), strays=(*job.strays, run_id))
            return replace(job, total_usage=job.total_usage + usage, updated=now)
        case _:
            assert_never(change)


def _with_progress(job: Job, progress: Progress, now: float) -> Job:
    if progress.total_usage.total_tokens > job.total_usage.total_tokens:  # an earlier host may have seen more
        job = replace(job, usage=progress.usage, total_usage=progress.total_usage)
    return replace(job, run=replace(job.run, files=tuple(dict.fromkeys(job.run.files + progress.files))), updated=now)


def state_after(error: Failure | None, asks: bool = False) -> JobState:
    """An interruption that was not our stop is a failure, so its key can take the job on."""
    if error is None:
        return "input_required" if asks else "completed"
    return "cancelled" if error.is_stop else "expired" if error.code in ("TIMED_OUT", MOVED_ON.code) else "failed"


def _ended(job: Job, error: Failure | None, asks: bool = False) -> Job:
    state = state_after(error, asks)
    job = replace(job, stop=None, stop_error=None)
    return replace(job, state=state, error=error, owner=None, sent=None, tentative=False, before=None)
