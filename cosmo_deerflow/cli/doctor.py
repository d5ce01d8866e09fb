"""`cosmo-deerflow doctor`."""

import asyncio
import json
import sys
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import click

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting, BridgeError, LoginFailed, Unreachable, quoted
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.runs.runtime import Runtime
from cosmo_deerflow.settings.agent import require_owner
from cosmo_deerflow.settings.loading import Settings, config_path


@dataclass
class Report:
    """A check that depends on a failed one is left out."""

    checks: dict[str, bool] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def note(self, name: str, problem: object = None) -> bool:
        self.checks[name] = problem is None
        if problem is not None:
            self.problems[name] = str(problem)
        return problem is None

    async def check(self, name: str, attempt: Awaitable[object]) -> bool:
        try:
            await attempt
        except BridgeError as error:
            return self.note(name, error)
        return self.note(name)


async def _check_nats(report: Report, settings: Settings, synadia: bool) -> None:
    async with AsyncExitStack() as stack:
        process = Process(settings, stack)
        needs_nats = synadia or settings.object_store or not settings.synapse
        if needs_nats and await report.check("nats_reachable", process.link()) and settings.object_store:
            await report.check("object_store", Bucket(settings.object_store, (await process.link()).connect).open())
        if settings.synapse:
            await report.check("synapse_reachable", process.synapse())


async def _check_deerflow(report: Report, settings: Settings, synadia: bool) -> None:
    runtime = Runtime(settings.model_copy(update={"deerflow_timeout_s": min(settings.deerflow_timeout_s, 5)}))
    try:
        try:
            models = [model.name for model in await runtime.gateway.models()]
        except LoginFailed as error:
            report.note("deerflow_reachable")
            report.note("deerflow_login", error)
            return
        except BridgeError as error:
            if isinstance(error, Unreachable):
                error.then("Start DeerFlow, or correct deerflow_url")
            elif isinstance(error, HttpStatusError):
                error = BadSetting(f"{settings.deerflow_origin} is not DeerFlow's Gateway (HTTP {error.status})")
                error.then("Correct deerflow_url; DeerFlow's usual port is 2026")
            report.note("deerflow_reachable", error)
            return
        report.note("deerflow_reachable")
        report.note("deerflow_login")
        report.note("deerflow_model", _model_problem(settings.model, models))
        if synadia and not settings.session:
            await report.check("conversations_private", runtime.accounts.require_private())
    finally:
        await runtime.aclose()


def _model_problem(wanted: str | None, models: list[str]) -> str | None:
    if not models:
        return "DeerFlow has no model: add one to its config.yaml"
    if wanted not in (None, *models):
        return f"DeerFlow has no model {quoted(wanted)}: set `model` to one of {', '.join(models)}"
    return None


async def examine(flags: dict[str, Any], synadia: bool) -> Report:
    report = Report(config={"config_file": str(config_path(flags["config_file"]))})
    try:
        settings = settings_from(flags)
        report.config |= settings.redacted()
        report.note("config")
        if synadia:
            try:
                require_owner(settings)
                report.note("owner_configured")
                report.config["prompt_subject"] = f"agents.prompt.{settings.address}"
            except BadSetting as error:
                report.note("owner_configured", error)
        await _check_nats(report, settings, synadia)
        await _check_deerflow(report, settings, synadia)
    except BadSetting as error:
        report.note("config", error)
    return report


def _show_table(report: Report) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("Check", "Result", "Next step", box=None)
    for name, holds in report.checks.items():
        table.add_row(name, "[green]ok" if holds else "[red]failed", Text(report.problems.get(name, "")))
    Console().print(table)


@click.command()
@click.option("--synadia/--no-synadia", default=True, help="With --no-synadia, check for serving only the Neuron.")
@setting_flags()
def doctor(synadia: bool, **flags: Any) -> int:
    """Check the settings, NATS, DeerFlow and the login. Exits 1 unless all hold."""
    report = asyncio.run(examine(flags, synadia))
    ok = not report.problems
    if sys.stdout.isatty():
        _show_table(report)
    else:
        summary = {
            "ok": ok,
            "checks": report.checks,
            "config": report.config,
            "messages": [*report.problems.values()],
        }
        click.echo(json.dumps(summary, indent=2))
    return 0 if ok else 1
