"""The scripted model: what it says next, given the last `@word` directive in the user's text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .store import USER_DATA, Json

DIRECTIVE = re.compile(r"(?<!\S)@([a-z]+)([^\n@]*)")
ODD_TOKENS = (
    "a",
    " ",
    "\n",
    "\n",
    "  b",
    "\u2028",
    "c\u2029",
    "\x85",
    "d",
    "\r\n",
    "数据",
    "🦌",
    "\t",
    "end",
)
REPORT_PATH = f"{USER_DATA}/outputs/report.md"
MAX_WRITE_KIB = 80  # The most that DeerFlow lets a model write in one call.


@dataclass(frozen=True)
class Call:
    name: str
    args: Json
    written: bytes | None = None
    """What `write_file` stores, when that is too large to pass through the stream as an argument."""


@dataclass(frozen=True)
class Reply:
    tokens: Sequence[str] = ()
    call: Call | None = None
    reasoning: Sequence[str] = ()
    silence_s: float = 0
    token_delay_s: float = 0
    false_start: Sequence[str] = ()
    """Tokens of a first attempt that breaks off."""


@dataclass(frozen=True)
class Failure:
    """The model's provider answers with this HTTP status."""

    status: int


def next_reply(user_texts: list[str], results: list[str]) -> Reply | Failure:
    """`results` holds what the tools have returned so far in this run."""
    latest = user_texts[-1] if user_texts else ""
    word, rest = [("", ""), *DIRECTIVE.findall(latest)][-1]
    try:
        return _follow(word, rest.split(), user_texts, results) or Reply(("echo: ", latest))
    except (ValueError, IndexError):
        return Failure(500)  # A directive with a missing or malformed number.


def _follow(word: str, args: list[str], user_texts: list[str], results: list[str]) -> Reply | Failure | None:
    done = len(results)
    match word:
        case "tokens":
            delay_s = float(args[1]) if args[1:] else 0
            return Reply([f"w{n} " for n in range(int(args[0]))], token_delay_s=delay_s)
        case "sleep":
            return Reply(("echo: ", user_texts[-1]), silence_s=float(args[0]))
        case "history":
            return Reply(("HISTORY: ", " | ".join(user_texts)))
        case "odd":
            return Reply(ODD_TOKENS)
        case "think":
            return Reply(("The ", "answer."), reasoning=("private ", "reasoning"))
        case "retry":
            return Reply(("Whole ", "answer."), false_start=("Lost ", "start "))
        case "fail":
            return Failure(int(args[0]))
        case "ask" | "options" | "form" | "risk":
            return Reply(("One ", "question. "), Call("ask_clarification", _question(word)))
        case "artifact" if done == 0:
            return Reply(("Writing ", "it. "), _write_report(int(args[0]) if args else 1))
        case "artifact" if done == 1:
            return Reply(call=Call("present_files", {"filepaths": [REPORT_PATH]}))
        case "artifact":
            return Reply(("Report ", "ready."))
        case "read" if done == 0:
            path = f"{USER_DATA}/uploads/{' '.join(args)}"
            return Reply(call=Call("read_file", {"description": "read", "path": path}))
        case "read":
            return Reply(("FILE: ", results[0]))
        case "todos" if done < 2:
            status = ("in_progress", "completed")[done]
            todos = [{"content": "Search", "status": status}, {"content": "Write", "status": status}]
            return Reply(call=Call("write_todos", {"todos": todos}))
        case "todos":
            return Reply(("Plan ", "done."))
        case "delegate" if done == 0:
            task = {"description": "count", "prompt": "@tokens 5", "subagent_type": "general-purpose"}
            return Reply(call=Call("task", task))
        case "delegate":
            return Reply(("Subagent ", "finished."))
        case "loop" if done < int(args[0]):
            note = {"description": "note", "path": f"{USER_DATA}/workspace/n{done}.txt", "content": "x"}
            return Reply(call=Call("write_file", note))
        case "loop":
            return Reply(("Loop ", "done."))
    return None


def _write_report(kib: int) -> Call:
    heading, one_kib = b"# Report\n", b"0123456789abcde\n" * 64
    report = heading + one_kib * kib
    shown = report if kib <= MAX_WRITE_KIB else heading + one_kib
    return Call("write_file", {"description": "report", "path": REPORT_PATH, "content": shown.decode()}, report)


def _question(word: str) -> Json:
    def ask(question: str, kind: str = "missing_info", **more: object) -> Json:
        return {"question": question, "clarification_type": kind, **more}

    match word:
        case "options":
            options = ["PostgreSQL", "SQLite"]
            return ask("Which database?", "approach_choice", context="Both would work.", options=options)
        case "form":
            city = {"name": "city", "label": "City", "type": "text", "required": True}
            days = {"name": "days", "label": "Days", "type": "number"}
            cabin = {"name": "cabin", "label": "Cabin", "type": "select", "options": ["economy", "business"]}
            return ask("Trip details?", fields=[city, days, cabin])
        case "risk":
            return ask("Delete 200 files?", "risk_confirmation")
    return ask("Which city?")
