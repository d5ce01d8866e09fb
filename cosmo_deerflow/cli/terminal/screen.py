"""Records for a person: what is finished scrolls away, and what is under way is redrawn below it."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from rich.console import Console, Group
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from cosmo_deerflow.cli.terminal import lines, records
from cosmo_deerflow.cli.terminal.live_area import LiveArea

if TYPE_CHECKING:
    from cosmo_deerflow.cli.terminal.markdown import Lines, MarkdownStream

# What these do shows as the plan, a subagent or the question.
_SHOWN_OTHERWISE = ("write_todos", "ask_clarification", "task")


class Screen:
    """Records as a person sees them.

    Without `is_live`, as for a log, each thing is printed when it begins and nothing is redrawn.
    """

    def __init__(self, console: Console, *, is_live: bool, is_interactive: bool, command: str | None) -> None:
        self.doing = ""
        self.tokens = 0
        self._has_handle = False
        self._console = console
        self._is_live = is_live
        self._is_interactive = is_interactive
        self._command = command
        self._area = LiveArea(console)
        self._elapsed_s = 0.0
        self._spinner = Spinner("dots", style="cyan")
        self._message: int | None = None
        self._tools: dict[str, records.ToolUse] = {}
        self._subagents: dict[str, records.Subagent] = {}
        self._plan: records.Plan | None = None
        self._last_kind = ""
        self._printed_rows = 0
        self._is_typing = False

    @cached_property
    def _text(self) -> "MarkdownStream":
        from cosmo_deerflow.cli.terminal.markdown import MarkdownStream  # late, since a piped answer needs none

        return MarkdownStream(self._console)

    def show(self, record: records.Record) -> None:
        was_drawn = self._area.is_drawn
        self._is_typing = False
        self._show(record)
        if was_drawn and not self._area.is_drawn:  # waiting for the next frame would make it flicker
            self.draw(self._elapsed_s)

    def _show(self, record: records.Record) -> None:
        match record:
            case records.Start():
                pass
            case records.Queued():
                self.doing = "Queued"
                if not self._is_live:
                    self._print("step", lines.note("Queued."))
            case records.Run():
                self.doing = ""
                if not self._has_handle:  # any of a job's handles leads to it
                    self._print("handle", lines.note(f"Handle: {record.handle}"))
                self._has_handle = True
            case records.Text():
                if record.message != self._message:
                    self._flush_text()
                self._message = record.message
                self._text.add(record.text)
            case records.Retry():
                self._text.discard()
                self._print("note", lines.note("That message was abandoned. It starts again.", "yellow"))
            case records.Refetch():
                self._text.discard()
                self._print("note", lines.note(f"{record.reason.rstrip('.')}. Fetching the result again.", "yellow"))
            case records.ToolUse() | records.ToolResult() | records.Subagent() | records.Plan():
                self._flush_text()
                self._progress(record)
            case records.Status():
                self._print("step", lines.note(record.status))
            case records.File():
                self._flush_text()
                self._print("file", lines.saved(record))
            case records.Question():
                self._settle()
                self._print("question", *lines.question(record, is_typed=self._is_interactive), wrap=True)
                self._is_typing = self._is_interactive
            case records.Reply():
                if not self._is_interactive:
                    self._print("question", lines.said(record.text), wrap=True)
            case records.End():
                self.close()
                self._print("evidence", *lines.evidence(record.evidence or []))
                if record.sources or self._message is not None:
                    self._print("sources", *lines.references(self._text.references, record.sources or []))
                self._print("end", *lines.ending(record, self._command))
            case _:
                assert_never(record)

    def said(self, prompt: str) -> None:
        self._print("prompt", lines.said(prompt), wrap=True)

    def draw(self, elapsed_s: float) -> None:
        if not self._is_live or self._is_typing:
            return
        self._elapsed_s = elapsed_s
        self._print_text(self._text.take_finished)
        self._print_text(self._text.take_settled)
        rows = [
            *(lines.plan(self._plan) if self._plan else []),
            *(lines.tool(use, lines.RUNNING) for use in self._tools.values() if use.name not in _SHOWN_OTHERWISE),
            *map(lines.subagent, self._subagents.values()),
        ]
        room = max(self._console.height - 4, 2)
        rows = rows[-(room // 2) :]
        # In a narrower window the preview takes more rows, and pushes as many into the scrollback, where they cannot
        # be erased. So it is kept to half the height of the finished rows above it, which then go there instead.
        preview = self._text.preview()[-max(min(room // 3, self._printed_rows // 2), 1) :]
        cost = f"  {lines.clock(elapsed_s)}" + (f", {self.tokens:,} tokens" if self.tokens else "")
        self._spinner.text = Text.assemble(lines.note(self.doing or "Working", ""), (cost, "dim"))
        above: Lines = [*self._gap_before_text(), *preview, []] if preview else [[]] if self._last_kind else []
        self._area.draw(Group(SegmentLines(above, new_lines=True), *map(_one_row, rows), self._spinner))

    def close(self) -> None:
        self._settle()
        self._is_live = False

    def _progress(self, record: records.ToolUse | records.ToolResult | records.Subagent | records.Plan) -> None:
        match record:
            case records.ToolUse():
                self._tools[record.id] = record
                if not self._is_live and record.name not in _SHOWN_OTHERWISE:
                    self._print("step", lines.tool(record, lines.RUNNING))
            case records.ToolResult():
                use = self._tools.pop(record.tool_use_id, None)
                if use and (record.is_error or (self._is_live and use.name not in _SHOWN_OTHERWISE)):
                    self._print("step", _one_row(lines.tool(use, lines.FAILED if record.is_error else lines.DONE)))
            case records.Subagent() if self._is_live and record.state == "started":
                self._subagents[record.id] = record
            case records.Subagent():
                self._subagents.pop(record.id, None)
                self._print("step", lines.subagent(record))
            case records.Plan():
                self._plan = record if record.steps else None
                if not self._is_live or all(step.status == "completed" for step in record.steps):
                    self._flush_plan()

    def _settle(self) -> None:
        """Ends the redrawing, and prints what it showed."""
        self._area.close()
        self._flush_text()
        if self._is_live:
            unfinished = [use for use in self._tools.values() if use.name not in _SHOWN_OTHERWISE]
            self._print("step", *(_one_row(lines.tool(use, lines.WAITING)) for use in unfinished))
        self._flush_plan()
        self._tools, self._subagents = {}, {}

    def _flush_plan(self) -> None:
        if self._plan:
            self._print("plan", *lines.plan(self._plan), wrap=True)
        self._plan = None

    def _flush_text(self) -> None:
        if self._message is not None:
            self._print_text(self._text.take_all)

    def _print_text(self, take: "Callable[[], Lines]") -> None:
        gap = self._gap_before_text()  # taking the lines may end their block
        if taken := take():
            self._area.erase()
            self._console.print(SegmentLines([*gap, *taken], new_lines=True))
            self._last_kind = "text"
            self._printed_rows += len(gap) + len(taken)

    def _gap_before_text(self) -> "Lines":
        goes_on = self._last_kind == "text" and self._text.is_mid_block
        return [] if goes_on or not self._last_kind else [[]]

    def _print(self, kind: str, *rows: Text, wrap: bool = False) -> None:
        """Prints `rows`, after a blank line if `kind` is new. Without `wrap`, a long row can be copied as one line."""
        if not rows:
            return
        self._area.erase()
        if self._last_kind not in ("", kind) and self._console.is_terminal:
            self._console.print()
        self._last_kind = kind
        self._printed_rows += len(rows)
        for row in rows:
            is_soft = not (self._console.is_terminal and (wrap or row.no_wrap))
            self._console.print(Group(row), soft_wrap=is_soft)


def _one_row(row: Text) -> Text:
    row.no_wrap, row.overflow = True, "ellipsis"
    return row
