"""The tutorial, typed into real shells, shows what its page shows. The recipes for calling run on what it sets up."""

import ast
import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from cosmonapse.dendrite import DendriteProtocolError

from cosmo_deerflow import BridgeError
from tests.harness.processes import BIN, ROOT, Child, free_port

DONE = "[exit "


def page(name, ports):
    text = (ROOT / "docs" / name).read_text()
    return re.sub(rf"\b({'|'.join(ports)})\b", lambda port: ports[port[0]], text)


def recipe(heading, ports):
    return re.search(rf"(?s)## {heading}\n.*?```python\n(.*?)```", page("calling.md", ports))[1]


class Shell(Child):
    """One of the reader's terminals, in the tutorial's folder with the virtual environment active."""

    def __init__(self, folder):
        super().__init__("bash", cwd=folder)
        self._seen = 0

    def _start(self, command, env, cwd):
        env = {name: value for name, value in env.items() if name != "COSMO_DEERFLOW_JOB_STORE"}
        env |= {"HOME": str(cwd), "PATH": f"{BIN}:{env['PATH']}", "PYTHONUNBUFFERED": "1"}
        streams = {"stdin": subprocess.PIPE, "stdout": self._output, "stderr": self._output}
        return subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, bufsize=0, **streams)

    def type(self, line):
        self._seen = len(self.log)
        self.process.stdin.write(f"{line}\n".encode())

    def shows(self, pattern):
        """The text since the latest line was typed, once it matches."""
        until = time.monotonic() + 30
        while not re.search(pattern, shown := self.log[self._seen :]):
            assert time.monotonic() < until, f"no {pattern!r} in:\n{shown}"
            time.sleep(0.02)
        return shown

    def run(self, command):
        """What a command prints. Its stdin is not the shell's, which would look like a silent pipe."""
        self.type(f'{{ {command}\n}} </dev/null; echo "{DONE}$?]"')
        return self.shows(re.escape(DONE) + r"\d+\]\n").rpartition(DONE)[0]

    def stop_server(self, stop):
        """What it prints as it ends. A line typed meanwhile could go to the server, and never reach the shell."""
        [server], before = psutil.Process(self.process.pid).children(), len(self.log)
        stop(server)
        server.wait(30)
        return self.log[before:]

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()


def pattern_of(shown):
    """The page's output, in which … stands for any text. A pipe gets other line breaks than a terminal does."""
    words = re.findall(r"…|[^\s…]+", shown)
    return "(?s)" + r"\s*".join(".*" if word == "…" else re.escape(word) for word in words)


class Reader:
    """Saves the page's files, types its commands, and checks the output of each."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.ports = {"8001": str(free_port()), "8770": str(free_port())}
        self.shells = {number: stack.enter_context(Shell(folder)) for number in "123"}
        self.model_calls = []  # so far, after each run of offer.py

    def follow(self):
        text = page("tutorial.md", self.ports)
        for block in re.finditer(r"(?s)```(python|toml|console)\n(.*?)```", text):
            if block[1] != "console":
                (self.folder / re.match(r"# (\S+)\n", block[2])[1]).write_text(block[2])
                continue
            terminal = re.findall(r"[Ii]n terminal (\d)", text[: block.start()])[-1]
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block[2]):
                self._type(terminal, command, shown)

    def _type(self, terminal, command, shown):
        shell = self.shells[terminal]
        if terminal != "3":  # a server
            shell.type(command)
            shell.shows(pattern_of(shown))
            return
        printed = shell.run(command)
        assert re.fullmatch(pattern_of(shown), printed.strip()), f"$ {command}\n{printed}"
        if "offer.py" in command:
            self.model_calls.append(self.shells["1"].log.count("model call"))

    def run_recipe(self, heading):
        (self.folder / "recipe.py").write_text(recipe(heading, self.ports))
        return self.shells["3"].run("python recipe.py")


@pytest.mark.slow
def test_the_tutorial_shows_what_its_page_shows_and_the_recipes_run_on_it(tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        reader.follow()
        standin, host, shell = reader.shells.values()
        first, again, made_up = reader.model_calls
        assert first == again < made_up
        assert host.log.count("outcome=repaired") == 2

        for heading in ("From a script", "From a notebook"):
            assert reader.run_recipe(heading) == "Hello from the stand-in.\n"

        (tmp_path / "app.py").write_text(recipe("From a web app", reader.ports))
        shell.type(f"uvicorn app:app --port {free_port()} &")
        url = re.search(r"http://\S+", shell.shows("Uvicorn running on .*\n"))[0]
        with httpx.Client(base_url=url, trust_env=False) as app:
            handle = app.post("/studies", params={"prompt": "Hello"}).json()["handle"]
            while (response := app.get(f"/studies/{handle}")).status_code == 202:
                time.sleep(0.02)
            assert response.json()["text"] == "Hello from the stand-in."
            assert app.get(f"/studies/{handle}0").status_code == 404

        assert "Traceback" not in host.stop_server(lambda server: server.send_signal(signal.SIGINT))
        assert standin.stop_server(lambda _: standin.type("")) == ""


async def run_workflow(standin, *changes):
    code = recipe("From a workflow", {"8001": str(standin.port)})
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    await eval(compile(code, "recipe", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})


async def test_a_neuron_on_an_orchestrator_calls_deerflow(standin, capsys):
    standin.script = lambda turn: f"Done: {turn.prompt}"
    await run_workflow(standin)
    assert capsys.readouterr().out == "Done: Size up Acme\n"


async def test_a_worker_cannot_dispatch(standin):
    as_worker = ("planner = Dendrite(synapse=synapse)", 'planner = Dendrite(synapse=synapse, role="worker")')
    with pytest.raises(DendriteProtocolError):
        await run_workflow(standin, as_worker)
    through_client = ("reply = await", 'await plan({"company": "Acme"}, None)  #')
    with pytest.raises(BridgeError) as raised:
        await run_workflow(standin, as_worker, through_client)
    assert (raised.value.code, standin.runs) == ("BAD_SETTING", [])
    assert 'Make the Dendrite without role="worker"' in raised.value.message
