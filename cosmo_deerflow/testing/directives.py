"""The scripted model: what it says next, given the last `@word` directive in the user's text."""

import json
import re
from collections.abc import Sequence

from .model_input import ChatMessage, ModelInput
from .records import USER_DATA, JsonDict
from .replies import Call, Failure, Reply

DIRECTIVE = re.compile(r"(?<!\S)@([a-z]+)([^\n@]*)")
MEMORY = re.compile(r"(?:<|&lt;)memory(?:>|&gt;)(.*?)(?:<|&lt;)/memory", re.DOTALL)
ODD_TOKENS = ("a", " ", "\n", "\n", "  b", "\u2028", "c\u2029", "\x85", "d", "\r\n", "数据", "🦌", "\t", "end")
CITED_TOKENS = (
    "NATS is a bus [cita",
    "tion:NATS Docs](https://exa",
    "mple.com/nats).\n\n## Sources\n",
    "- [NATS Docs](https://example.com/nats) - The manual",
)
REPORT_PATH = f"{USER_DATA}/outputs/report.md"
MAX_WRITE_KIB = 80  # The most that DeerFlow lets a model write in one call.
PLAYED_TOKEN_CHARS = 5


def follow_directive(sent: ModelInput) -> Reply | Failure:
    latest, results = "", list[str]()
    for message in reversed(sent.messages):
        if message.role == "user":
            latest = message.text
            break
        if message.role == "tool":
            results.insert(0, message.text)
    else:
        return Failure(500)  # No user has spoken.
    word, rest = [("", ""), *DIRECTIVE.findall(latest)][-1]
    args = rest.split()
    try:
        if word in ("", "play"):
            reply = _play(sent.messages)
        elif word == "fail":
            return Failure(int(args[0]))
        else:
            reply = _speak(word, args, sent) or _work(word, args, results)
    except (ValueError, LookupError, TypeError, AttributeError):
        return Failure(500)  # A directive with a missing or malformed argument.
    return reply or Reply(("echo: ", latest))


def _play(messages: Sequence[ChatMessage]) -> Reply | None:
    """The latest `@play` has a reply for each model call since, through later turns too. Its last repeats."""
    calls_since, is_told = 0, False
    for message in reversed(messages):
        calls_since += message.role == "assistant"
        if message.role == "user" and "@play " in message.text:
            replies = json.JSONDecoder().raw_decode(message.text.partition("@play ")[2])[0]
            reply = replies[min(calls_since, len(replies) - 1)]
            reply = {"text": reply["if_told"]} if is_told and "if_told" in reply else reply
            text = reply.get("text", "")
            return Reply(
                [text[at : at + PLAYED_TOKEN_CHARS] for at in range(0, len(text), PLAYED_TOKEN_CHARS)],
                [Call(name, args) for name, args in reply.get("calls", ())],
                reasoning=[reply["reasoning"]] if "reasoning" in reply else (),
                finish=reply.get("finish"),
                silence_s=float(reply.get("sleep", 0)),
                false_start=[reply["lost"]] if "lost" in reply else (),
                has_usage=bool(reply.get("usage", True)),
            )
        is_told |= message.role == "user"
    return None


def _speak(word: str, args: list[str], sent: ModelInput) -> Reply | None:
    """The directives that take one model call."""
    match word:
        case "tokens":
            delay_s = float(args[1]) if args[1:] else 0
            return Reply([f"w{n} " for n in range(int(args[0]))], token_delay_s=delay_s)
        case "sleep":
            return Reply(("echo: ", sent.user_texts[-1]), silence_s=float(args[0]))
        case "history":
            return Reply(("HISTORY: ", " | ".join(sent.user_texts)))
        case "recall":
            remembered = " ".join(MEMORY.findall("\n".join(sent.user_texts))).split()
            return Reply(("MEMORY: ", " ".join(remembered) or "none"))
        case "tools":
            return Reply(("TOOLS: ", " ".join(sent.tools)))
        case "params":
            return Reply(("PARAMS: ", json.dumps(sent.params)))
        case "odd":
            return Reply(ODD_TOKENS)
        case "cite":
            return Reply(CITED_TOKENS)
        case "think":
            return Reply(("The ", "answer."), reasoning=("private ", "reasoning"))
        case "retry":
            return Reply(("Whole ", "answer."), false_start=("Lost ", "start "))
    return None


def _work(word: str, args: list[str], results: list[str]) -> Reply | None:
    """The directives that call tools. `results` holds what those have returned since the user spoke."""
    done = len(results)
    match word:
        case "ask" | "options" | "form" | "risk" if done == 0:
            return Reply(("One ", "question. "), [Call("ask_clarification", _question(word))])
        case "call" if done == 0:
            return _call(args[0], **json.loads(" ".join(args[1:]) or "{}"))
        case "call":
            return Reply(("RESULT: ", results[0]))
        case "artifact" if done == 0:
            return Reply(("Writing ", "it. "), [_write_report(int(args[0]) if args else 1)])
        case "artifact" if done == 1:
            return _call("present_files", filepaths=[REPORT_PATH])
        case "artifact":
            return Reply(("Report ", "ready."))
        case "read" if done == 0:
            return _call("read_file", description="read", path=f"{USER_DATA}/uploads/{' '.join(args)}")
        case "read":
            return Reply(("FILE: ", results[0]))
        case "todos" if done < 2:
            status = ("in_progress", "completed")[done]
            return _call("write_todos", todos=[{"content": step, "status": status} for step in ("Search", "Write")])
        case "todos":
            return Reply(("Plan ", "done."))
        case "delegate" if done == 0:
            return _call("task", description="count", prompt="@tokens 5", subagent_type="general-purpose")
        case "delegate":
            return Reply(("Subagent ", "finished."))
        case "sub" if done == 0:
            return _call("task", description="sub", prompt=f"@{' '.join(args)}", subagent_type="general-purpose")
        case "sub":
            return Reply(("SUBAGENT: ", results[0]))
        case "loop" if done < int(args[0]):
            note = {"description": "note", "path": f"{USER_DATA}/workspace/n{done}.txt", "content": "x"}
            return Reply(calls=[Call("write_file", note)], may_loop=True)
        case "loop":
            return Reply(("Loop ", "done."))
    return None


def _call(tool: str, /, **args: object) -> Reply:
    return Reply(calls=[Call(tool, args)])


def _write_report(kib: int) -> Call:
    heading, one_kib = b"# Report\n", b"0123456789abcde\n" * 64
    report = heading + one_kib * kib
    shown = report if kib <= MAX_WRITE_KIB else heading + one_kib
    return Call("write_file", {"description": "report", "path": REPORT_PATH, "content": shown.decode()}, report)


def _question(word: str) -> JsonDict:
    def ask(question: str, kind: str = "missing_info", **more: object) -> JsonDict:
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
