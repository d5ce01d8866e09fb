"""`cosmo-deerflow doctor`."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import click
from pydantic import JsonValue

from cosmo_deerflow.bus.objects import Bucket
from cosmo_deerflow.cli.flags import setting_flags, settings_from
from cosmo_deerflow.errors import BadSetting, BridgeError, Forbidden, LoginFailed, Unreachable, quoted
from cosmo_deerflow.gateway.http import HttpStatusError
from cosmo_deerflow.host import checks, nats_accounts
from cosmo_deerflow.host.process import Process
from cosmo_deerflow.jobs.runtime import Runtime
from cosmo_deerflow.settings.agent import require_owner
from cosmo_deerflow.settings.loading import config_path

TIMEOUT_S = 5


@dataclass
class Report:
    """The checks that were made, and what is wrong. One that depends on a failed one is left out."""

    checks: dict[str, bool] = field(default_factory=dict)
    config: dict[str, JsonValue] = field(default_factory=dict)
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


async def _check_bus(report: Report, process: Process, synadia: bool) -> None:
    settings = process.settings
    needs_nats = synadia or settings.object_store or settings.job_queue or not settings.synapse
    is_up = not needs_nats or await report.check("nats_reachable", process.link())
    if is_up and settings.object_store:
        await report.check("object_store", Bucket(settings.object_store, (await process.link()).connect).open())
    if is_up and settings.job_queue:
        await report.check("job_queue", checks.require_jetstream(await process.link()))
    if settings.synapse:
        is_up &= await report.check("synapse_reachable", process.synapse())
    if is_up and (settings.allowed_senders or settings.callers) and checks.serves_neuron(settings, synadia=synadia):
        await report.check("neuron_apart", checks.require_neuron_apart(process, synadia=synadia))
    if is_up and (settings.tools or settings.tools_port):
        from cosmo_deerflow.tools.checks import check_tools

        async for name, problem in check_tools(process):
            report.note(name, problem)


async def _check_deerflow(report: Report, runtime: Runtime, private: bool) -> None:
    settings, accounts = runtime.settings, runtime.accounts
    try:
        try:
            await accounts.prove()
        except (LoginFailed, Forbidden) as error:
            report.note("deerflow_reachable")
            report.note("deerflow_token", error)
            return
        report.note("deerflow_reachable")
        if settings.deerflow_token:
            report.note("deerflow_token")
        models = await (runtime.gateway if accounts.uses_login else accounts.service).models()
    except LoginFailed as error:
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
    report.note("deerflow_login")
    report.note("deerflow_model", _model_problem(settings.model, [model.name for model in models]))
    await report.check("deerflow_assistants", checks.require_assistants(runtime))
    await report.check("deerflow_search", checks.require_search(runtime))
    if private:
        await report.check("conversations_private", accounts.require_private())


def _model_problem(wanted: str | None, models: list[str]) -> str | None:
    if not models:
        return "DeerFlow has no model: add one to its config.yaml"
    if wanted not in (None, *models):
        return f"DeerFlow has no model {quoted(wanted)}: set `model` to one of {', '.join(models)}"
    return None


async def examine(flags: Mapping[str, object], synadia: bool = True) -> Report:
    config_file = config_path(str(flags["config_file"] or ""))
    report = Report(config={"config_file": str(config_file)})
    try:
        settings = settings_from(flags)
        report.config |= settings.redacted()
        checks.require_token_for_accounts(settings)
        report.note("config")
        if synadia:
            try:
                require_owner(settings)
                report.note("owner_configured")
                report.config["prompt_subject"] = f"agents.prompt.{settings.address}"
            except BadSetting as error:
                report.note("owner_configured", error)
            if (accounts := nats_accounts.path_beside(config_file)).exists():
                report.note("nats_accounts", nats_accounts.problem(accounts, settings))
        neuron = checks.serves_neuron(settings, synadia=synadia)
        async with AsyncExitStack() as stack:
            process, timeout_s = Process(settings, stack), min(settings.deerflow_timeout_s, TIMEOUT_S)
            runtime = Runtime(settings.model_copy(update={"deerflow_timeout_s": timeout_s}), process.nats)
            stack.push_async_callback(runtime.aclose)
            await _check_bus(report, process, synadia)
            await report.check("job_store", runtime.database.check())
            await _check_deerflow(report, runtime, checks.needs_privacy(settings, synadia=synadia, neuron=neuron))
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
def doctor(synadia: bool, **flags: object) -> int:
    """Check the settings, NATS, the job store, DeerFlow and the login. Exits 1 unless all hold."""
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
