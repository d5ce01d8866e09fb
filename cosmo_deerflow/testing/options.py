"""The stand-in's options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Literal

from .records import Version
from .script import Script, Tool

SKILLS = {"deep-research": "Researches a topic from several angles.", "data-analysis": "Analyses a spreadsheet."}


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """How a stand-in is set up. All but `version`, `port` and `ssl` may be changed while it serves."""

    version: Version = "2.1"
    port: int = 0
    """0 picks a free one."""
    ssl: SSLContext | None = None
    """Serves https."""
    database: Literal["sqlite", "postgres", "memory"] = "sqlite"
    """The back end whose faults to show."""
    foreign_worker: bool = False
    """Join and cancel get 409, as from a worker that does not own the run."""

    script: Script | None = None
    """Plays the model, in place of directives."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    """More tools for the model, such as `web_search`."""
    mcp_servers: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    """The `mcpServers` of `extensions_config.json`. Those of type `http` are really called."""
    interceptor: bool = True
    """Calls to the server `bus` name their thread, as after `cosmo-deerflow tools --install`."""
    browser: bool = False
    """Offers `browser_navigate`, which adds a frame to the thread's artifacts."""
    skills: Mapping[str, str] = field(default_factory=SKILLS.copy)
    """Descriptions by name."""
    agents: Collection[str] = ()
    """The names of custom agents. With none, the agents API is off."""

    login: tuple[str, str] | None = None
    """The admin's `(email, password)`. Without it or `accounts`, authentication is off."""
    accounts: Mapping[str, str] = field(default_factory=dict)
    """The passwords of ordinary users, by email."""
    internal_token: str | None = None
    """The value of `DEER_FLOW_INTERNAL_AUTH_TOKEN`, whose holder acts for any owner. On 2.0, as in DeerFlow, such an
    owner cannot patch, search, upload or download."""
    refuses_basic: bool = False
    """A login that comes with an `Authorization` header gets 401, as from DeerFlow 2.1.0 on."""
    needs_approval: Collection[str] = ()
    """Tools whose calls leave a run `waiting_for_input`, as with DeerFlow 2.3's tool approval. A run with
    `command.resume.responses` decides on them."""

    memory: bool = False
    memory_injection: bool = True
    memory_mode: Literal["middleware", "tool"] = "middleware"
    memory_debounce_s: float = 0.1
    """How long after a turn its facts are stored, even if the memory was deleted meanwhile."""

    max_files: int = 10
    max_file_bytes: int = 50 << 20
    max_upload_bytes: int = 100 << 20
    """For all the files of one request."""
    convert_documents: bool = False
    """An uploaded `q3.xlsx` also writes `q3.md`."""
    forbidden_files: Collection[str] = ()
    """Names whose download gets 403, as a link out of the sandbox does."""

    buffer_events: int = 256
    """How many events of a run are kept for slow readers and joins."""
    heartbeat_s: float = 15
    """Silence after which a stream gets a heartbeat."""
    retain_s: float = 60
    """How long a run's events can be joined after it ends."""
    progress_s: float = 5
    """The least time between two updates of a running run's token totals. 2.0 updates them only as a subagent ends."""

    def __post_init__(self) -> None:
        if self.version not in ("2.0", "2.1"):
            raise ValueError(f"version must be '2.0' or '2.1', not {self.version!r}")
        if self.database not in ("sqlite", "postgres", "memory"):
            raise ValueError(f"database must be 'sqlite', 'postgres' or 'memory', not {self.database!r}")
        if self.buffer_events < 1:
            raise ValueError("buffer_events must be at least 1")
