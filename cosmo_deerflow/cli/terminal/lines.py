"""How each record reads. All text of an agent or of a stored file passes through `escape_controls` here."""

import shlex
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.filesize import decimal
from rich.text import Text

from cosmo_deerflow.cli.terminal import records
from cosmo_deerflow.cli.terminal.escape import escape_controls, escape_line
from cosmo_deerflow.errors import one_line
from cosmo_deerflow.model import questions

if TYPE_CHECKING:
    from cosmo_deerflow.cli.terminal.markdown import References

RUNNING, DONE, FAILED, WAITING = ("▸", "cyan"), ("✓", "green"), ("✗", "red"), ("○", "dim")
Mark = tuple[str, str]
MAX_DETAIL_CHARS, MAX_VALUE_CHARS = 200, 32
_SANDBOX = "/mnt/user-data/"  # DeerFlow's paths all begin so
_TELLING_INPUTS = ("query", "url", "path", "filepaths", "command", "description")


def _row(mark: Mark, name: str, detail: str = "", style: str = "") -> Text:
    detail = one_line(escape_line(detail), MAX_DETAIL_CHARS)
    return Text.assemble(mark, " ", (escape_line(name), style), (f"  {detail}" if detail else "", "dim"))


def clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def note(text: str, style: str = "dim") -> Text:
    return Text(escape_line(text), style)


def tool(use: records.ToolUse, mark: Mark) -> Text:
    value = next((use.input[key] for key in (*_TELLING_INPUTS, *use.input) if use.input.get(key)), "")
    values = value if isinstance(value, list) else [value]
    return _row(mark, use.name, ", ".join(str(one).removeprefix(_SANDBOX) for one in values))


def subagent(record: records.Subagent) -> Text:
    mark = {"started": RUNNING, "completed": DONE}.get(record.state, FAILED)
    return _row(mark, f"subagent {record.state.replace('_', ' ')}", record.description)


def plan(record: records.Plan) -> list[Text]:
    looks = {"completed": (DONE, "dim"), "in_progress": (RUNNING, "bold")}
    done = sum(step.status == "completed" for step in record.steps)
    rows = [Text.assemble(("Plan", "bold"), (f"  {done} of {len(record.steps)} done", "dim"))]
    for step in record.steps:
        mark, style = looks.get(step.status, (WAITING, ""))
        rows.append(Text("  ") + _row(mark, step.content, style=style))
    return rows


def saved(record: records.File) -> Text:
    return Text.assemble(("↓", "green"), f" Saved {escape_line(record.path)}", (f"  {decimal(record.size)}", "dim"))


def question(record: records.Question, *, is_typed: bool) -> list[Text]:
    """A question's lines. With `is_typed` a form's fields are left out, since each is shown when it is asked for."""
    asked = record.model_copy(update={"fields": []} if is_typed else {}).asked()
    details = questions.render(asked).removeprefix(asked.question).strip("\n")
    heading = Text.assemble(("? ", "bold cyan"), (escape_controls(asked.question), "bold"))
    return [heading, Text(escape_controls(details))] if details else [heading]


def said(text: str) -> Text:
    return Text.assemble(("> ", "bold cyan"), escape_controls(text))


def references(cited: "References", sources: list[records.Source]) -> list[Text]:
    """All that the text cited, by the numbers that it showed, and then the other sources."""
    unseen = {cited.number(source.url, source.title) for source in sources if not source.seen}
    rows = [
        Text.assemble(
            (f"[{number}] ", "cyan"),
            escape_line(f"{title} {url}"),
            ("  unseen: no tool returned this address" if number in unseen else "", "yellow"),
        )
        for number, (url, title) in enumerate(cited.titles.items(), 1)
    ]
    return [Text("References", "bold"), *rows] if rows else []


def evidence(entries: list[records.Evidence]) -> list[Text]:
    """A table of field, value, status and source."""
    cells = [(one.field or "/", one_line(one.value, MAX_VALUE_CHARS), one.status, one.source or "") for one in entries]
    rows = [tuple(map(escape_line, row)) for row in [("FIELD", "VALUE", "STATUS", "SOURCE"), *cells]]
    widths = [min(max(map(cell_len, column)), MAX_VALUE_CHARS) for column in zip(*rows, strict=True)]
    styles = {"STATUS": "bold", "quoted": ""}
    return [
        Text(
            "".join(
                cell + " " * max(width + 2 - cell_len(cell), 2) for cell, width in zip(row, widths, strict=True)
            ).rstrip(),
            styles.get(row[2], "yellow"),
        )
        for row in rows
        if entries
    ]


def ending(end: records.End, command: str | None) -> list[Text]:
    """What the run cost, and what to type next. `command` is `ask` with the flags that reach this agent.

    Without it, the next thing is typed in `chat`.
    """

    def step(label: str, flag: str, key: str | None, *rest: str) -> list[Text]:
        if command is None and rest:
            return []
        words = [command, flag] if command else [flag.replace("--", "/")]
        line = " ".join([*words, shlex.quote(key or ""), *rest])
        return [Text.assemble((f"{label}: ", "dim"), escape_line(line))] if key else []

    match end.outcome:
        case "answer":
            took = f"Done in {end.t:.1f} s" if end.t < 60 else f"Done in {clock(end.t)}"
            if usage := end.usage:
                took += f", {usage.total_tokens:,} tokens ({usage.input_tokens:,} in, {usage.output_tokens:,} out)"
                took += ", estimated" if usage.estimated_tokens else ""
            cost = [note(took)] if end.usage or end.handle else []
            return [*cost, *step("Continue", "--continue", end.conversation, "PROMPT")]
        case "detached":
            return [*step("Follow it", "--result", end.handle), *step("Stop it", "/stop", end.handle)]
        case "question" if end.resumable:
            return step("Answer it", "--result", end.handle, "ANSWER")
        case "question":
            return [note("This agent keeps no open question. To answer it, ask again with a terminal as stdin.")]
        case _:
            cause = [note(end.reason or "", "yellow")] if end.outcome == "interrupted" else []
            if end.code in ("INCOMPLETE", "BAD_OUTPUT"):
                return step("Continue", "--continue", end.conversation, "PROMPT")
            return [*cause, *step("Get its result", "--result", end.handle if end.resumable else None)]
