"""DeerFlow's tool calls: their kinds, where one that reaches the bus comes from, and the mark on its trace."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cosmo_deerflow.errors import Forbidden
from cosmo_deerflow.model.urls import normal_url

SERVER_NAME = "bus"  # of our MCP server in DeerFlow, which puts it in front of each tool's name
BUS_PREFIX = f"{SERVER_NAME}_"
# These give back a model's own words.
PROSE_TOOLS = frozenset({"task", "write_todos", "ask_clarification", "present_files", "write_file", "str_replace"})
# These can give back whatever a model wrote earlier.
SANDBOX_TOOLS = frozenset({"read_file", "grep", "glob", "ls", "bash"})
FETCHES = re.compile("fetch|navigate|crawl|scrape|extract|capture")
_URL_FIELDS = ("url", "urls", "link", "href")
UNANSWERED = frozenset({"UNREACHABLE", "TIMED_OUT", "OVERLOADED", "SHUTTING_DOWN", "PART_LOST"})
NO_THREAD = "The call does not say which thread it comes from"

_ULID_ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_MARK = "T00CA11S"


@dataclass(frozen=True, slots=True)
class Chain:
    """The work that a request is a part of: its first cosmonapse trace, and its `root_id` in Synadia's Fabric."""

    trace_id: str | None = None
    root_id: str | None = None


def addresses_of(fields: Mapping[str, object]) -> list[str]:
    """The normalised URLs that are the whole of a field meant for one, in a call's arguments or a result's entry."""
    given = (fields.get(name) for name in _URL_FIELDS)
    texts = (text for each in given for text in (each if isinstance(each, list) else [each]) if isinstance(text, str))
    return list(dict.fromkeys(normal_url(text) for text in texts if text.lower().startswith(("http://", "https://"))))


def failure_text(tool: str, code: str, cause: object) -> str:
    """What the model reads of a bus tool's failure."""
    return f"{tool} failed ({code}): {cause}"


def is_unanswered(tool: str, error: str) -> bool:
    """Whether DeerFlow's `error` for a bus tool says that no answer came, and not that the answer was a refusal."""
    ours = re.search(rf"{re.escape(tool)} failed \(([^)]*)\): ", error)
    if ours:
        return ours[1] in UNANSWERED or error.startswith(NO_THREAD, ours.end())
    return not error.startswith("Error invoking tool")


def marked(trace_id: str) -> str:
    """Its time, 40 fresh random bits and the mark. ULIDs of one millisecond differ only at their end.

    The trace id is all that a Neuron on a stock Axon sees, and the bridges pass it on.
    """
    return trace_id[:-16] + "".join(secrets.choice(_ULID_ALPHABET) for _ in range(8)) + _MARK


def refuse_tool_call(trace_id: str, via: Iterable[str] = ()) -> None:
    """Such a run could call the tool again without end, or wait for the slot that its own caller holds."""
    if any(step.startswith("trc_") and step.endswith(_MARK) for step in (trace_id, *via)):
        raise Forbidden("DeerFlow may not call itself: this tool leads back to DeerFlow").then(
            "Do the work yourself, or give it to a subagent"
        )
