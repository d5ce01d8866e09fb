"""`cosmo-deerflow init`."""

import re
import shlex
from pathlib import Path

import click

from cosmo_deerflow.errors import BadSetting, BridgeError

# The text of neurons/deerflow.py, which is not installed with the package.
MODULE = '''\
"""DeerFlow, a research agent. Set DEERFLOW_URL, and DEERFLOW_USERNAME and DEERFLOW_PASSWORD if it has a login."""

from cosmo_deerflow import DeerFlowAxon

AXON = DeerFlowAxon(neuron_id="deerflow")
'''
# A node of its own, as `cosmo init` and Genesis give each Neuron.
BUILDER = """\
from neurons import deerflow


def build_deerflow(synapse) -> Dendrite:
    node = Dendrite(
        synapse=synapse, namespace=NAMESPACE,
        dendrite_id="deerflow-node", role="worker",
    )
    node.attach_axon(deerflow.AXON)
    return node"""
TRIAL = """\
cosmo synapse start memory --namespace={namespace}
SYNAPSE_URL=cosmo://127.0.0.1:7070 python brain.py
cosmo dispatch --url=cosmo://127.0.0.1:7070 --namespace={namespace} --neuron deerflow \\
    --timeout 600 --input '{{"prompt": "What is NATS?"}}'"""


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _add_module(path: Path) -> str:
    """Says what it did."""
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(MODULE)
    except OSError as error:
        if not (path.is_symlink() or path.is_file()):
            raise BridgeError(f"{path} cannot be written: {error.strerror}") from None
        return f"Kept {path}, which " + ("is up to date." if _text_of(path) == MODULE else "differs from ours.")
    return f"Wrote {path}."


def _steps_left(project: Path) -> list[tuple[str, str]]:
    """Each step, and the text that goes with it. The project's files are read, never run."""
    brain = re.sub(r"#.*", "", _text_of(project / "brain.py"))
    named = re.search(r"""(?m)^NAMESPACE\s*=\s*["']([^"'\n]+)["']""", _text_of(project / "config.py"))
    steps = []
    if "deerflow.AXON" not in brain:
        steps.append(("In brain.py, add this above `async def main`:", BUILDER))
    if steps or len(re.findall(r"\bbuild_deerflow\b", brain)) == 1:
        steps.append(("In brain.py, add this to the arguments of `run_brain`:", "build_deerflow(synapse),"))
    return [
        *steps,
        (
            "Where brain.py will run, set DeerFlow's URL (with a login, DEERFLOW_USERNAME and DEERFLOW_PASSWORD too):",
            "export DEERFLOW_URL=http://localhost:2026",
        ),
        (
            "Try it from the project's folder, each command in a terminal of its own:",
            TRIAL.format(namespace=shlex.quote(named[1]) if named else "NAMESPACE"),
        ),
    ]


@click.command()
@click.argument("project", metavar="[DIR]", default=".", type=click.Path(path_type=Path))
def init(project: Path) -> int:
    """Add DeerFlow to a `cosmo init` project. Overwrites nothing."""
    if not ((project / "brain.py").is_file() or (project / "neurons").is_dir()):
        problem = BadSetting(f"{project.absolute()} is not a cosmo project: it has no brain.py and no neurons/")
        raise problem.then(f"Make one with `cosmo init {shlex.quote(str(project))}`")
    click.echo(_add_module(project / "neurons" / "deerflow.py"))
    for number, (step, text) in enumerate(_steps_left(project), 1):
        # Code starts at the margin, so that it can be pasted as it is.
        click.echo(f"\n{click.style(f'{number}. {step}', bold=True)}\n\n{text}")
    return 0
