"""A machine on which the operator's recipes are typed, with its /etc, /opt and /var in a temporary folder.

No systemd runs in a test. `systemctl` is played here: it runs the installed unit's ExecStart with only the variables,
folders and credentials that the unit asks for. The unit's sandbox and its dynamic user are not played.
"""

import asyncio
import os
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack

from cosmo_deerflow import Client
from tests.harness.processes import BIN, ROOT, Child, free_port


def blocks(page, heading):
    """The code blocks of a page's section."""
    section = re.search(rf"(?ms)^## (?:\d\. )?{heading}\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text())[1]
    return re.findall(r"(?ms)^```\w+\n(.*?)^```", section)


class Service(Child):
    """A process that inherits no variable."""

    def __init__(self, *command, env):
        self._env = env
        super().__init__(*command, cwd="/")

    def _start(self, command, env, cwd):
        return super()._start(command, self._env, cwd)


class Machine(ExitStack):
    """`variables` are those of root's shell, and `services` the processes of the two units."""

    def __init__(self, root, nats_program, deerflow):
        super().__init__()
        self.root, self._nats_program, self._deerflow = root, nats_program, deerflow
        self.nats_url = f"nats://127.0.0.1:{free_port()}"
        self.config = root / "etc/cosmo-deerflow/config.toml"
        self.variables = {"HOME": str(root / "root"), "PATH": os.environ["PATH"]}
        self.services = {}
        for folder in "etc/systemd/system", "var/backups", "opt", "root":
            (root / folder).mkdir(parents=True)

    def local(self, text):
        text = re.sub(r"/(etc|opt|var)/", rf"{self.root}/\1/", text).replace(
            "http://localhost:2026", self._deerflow.url
        )
        return text.replace("127.0.0.1:4222", self.nats_url.removeprefix("nats://"))

    async def set_up(self, people):
        """Follows docs/team.md."""
        install, config = blocks("team.md", "Install the host")
        await self.type(install)
        self.config.write_text(self.local(config).replace('"..."', f'"{self._deerflow.token}"'))
        for name in people:
            self.variables[f"{name.upper()}_KEY"] = await self.new_key(name)
        nats_config, start = blocks("team.md", "List them, and start")
        (self.root / "etc/nats-server.conf").write_text(self.local(nats_config))
        await self.type(start.replace("-o nats ", ""))

    async def new_key(self, person, file="team.nk"):
        [command] = blocks("team.md", "Each person makes a key")
        return (await self.type(command.replace("team.nk", file), person)).strip()

    def client(self, person, file="team.nk"):
        return Client.connect(nats_url=self.nats_url, nats_nkey=self.root / "home" / person / file, owner="acme")

    def set(self, setting, value):
        """Edits the config file, as the operator would."""
        rest = re.sub(rf"(?m)^{setting} = .*\n", "", self.config.read_text())
        self.config.write_text(f'{setting} = "{value}"\n{rest}')

    async def follow(self, task, *changes):
        """Types a recipe of docs/upkeep.md, and gives what it prints."""
        [commands] = blocks("upkeep.md", task)
        for old, new in changes:
            assert old in commands
            commands = commands.replace(old, new)
        return await self.type(commands)

    async def type(self, commands, person=None):
        """Each command must succeed."""
        lines = re.split(r"\n| && ", self.local(commands).strip())
        return "".join([await asyncio.to_thread(self._run, line, person) for line in lines])

    def _run(self, line, person):
        program, *args = shlex.split(line, comments=True) or [""]
        if program == "systemctl":
            self._systemctl(args[0], args[-1])
        elif program == "python3":  # the test's own virtual environment stands for the new one
            (self.root / "opt/cosmo-deerflow").symlink_to(BIN.parent)
        elif not program.endswith("/pip"):
            env = self.variables | ({"HOME": str(self.root / "home" / person)} if person else {})
            env = {name: value for name, value in env.items() if not (person and name.startswith("COSMO"))}
            script = f"{line}; env" if program == "export" else line
            options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 60}
            done = subprocess.run(["bash", "-c", script], env=env, cwd=ROOT, **options)
            assert done.returncode == 0, f"$ {line}\n{done.stdout}{done.stderr}"
            if program != "export":
                return done.stdout
            self.variables = dict(one.split("=", 1) for one in done.stdout.splitlines())
        return ""

    def _systemctl(self, verb, name):
        if verb == "reload":
            reloads = (nats := self.services[name]).log.count("Reloaded server configuration")
            nats.process.send_signal(signal.SIGHUP)
            nats.wait_for(rf"(?s)(Reloaded server configuration.*){{{reloads + 1}}}", 5)
        if verb in ("stop", "restart") and (service := self.services.pop(name, None)):
            service.terminate()
            assert service.process.wait(45) == 0 and "Traceback" not in service.log, service.log
        if verb in ("start", "restart", "enable"):
            nats = self._nats_program, "-c", self.root / "etc/nats-server.conf"
            service = Service(*nats, env={}) if name == "nats-server" else self._host()
            self.services[name] = self.enter_context(service)
            service.wait_for("Server is ready|each prompt has a private conversation")

    def _host(self):
        folder, credentials = self.root / "etc/systemd/system", self.root / "run/credentials"
        text = "".join(path.read_text() for path in (folder / "cosmo-deerflow.service", *folder.glob("*.d/*.conf")))
        text = self.local(text).replace("%d", str(credentials))
        text = text.replace("%S", f"{self.root}/var/lib").replace("%t", f"{self.root}/run")
        unit = {}
        for name, value in re.findall(r"(?m)^(\w+)=(.*)", text):
            unit[name] = [*unit.get(name, []), value] if value else []
        assert all(path.startswith("-") or os.path.exists(path) for path in unit["EnvironmentFile"])
        for made in credentials, self.root / "var/lib" / unit["StateDirectory"][0]:
            made.mkdir(parents=True, exist_ok=True)
        for name, path in (one.split(":") for one in unit["LoadCredential"]):
            shutil.copy(path, credentials / name)
        [command] = unit["ExecStart"]
        return Service(*shlex.split(command), env=dict(one.split("=", 1) for one in unit["Environment"]))
