"""A nats-server whose users have NKeys, so that stock clients can sign."""

import json
import os
import re
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

import nkeys
from synadia_ai.agents import resolve_nats_connection_bundle

from cosmo_deerflow.host.local_nats import nats_server_path
from tests.harness.callers import calling
from tests.harness.processes import ROOT, NatsServer


def recent_nats_server():
    """Before 2.10, nothing tells a client who it is, and the SDK will not sign."""
    unpacked = ROOT / ".nats/usr/sbin/nats-server"
    program = os.environ.get("TEST_NATS_SERVER") or (unpacked if unpacked.exists() else nats_server_path())
    version = re.search(r"(\d+)\.(\d+)", subprocess.check_output([program, "--version"], text=True))
    return program if (int(version[1]), int(version[2])) >= (2, 10) else None


def new_nkey():
    """A user's seed and public key."""
    seed = nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER)
    return seed.decode(), nkeys.from_seed(bytearray(seed)).public_key.decode()


@dataclass
class NatsUser:
    """`context` names a NATS CLI context with this user's seed: pass it as `nats_context`."""

    key: str
    seed_file: Path
    context: str
    url: str

    @classmethod
    def saved(cls, name, seed, key, url, **fields):
        folder = Path.home() / ".config/nats/context"
        folder.mkdir(parents=True, exist_ok=True)
        context = f"{name}-{secrets.token_hex(4)}"
        seed_file = folder / f"{context}.nk"
        seed_file.write_text(seed)
        (folder / f"{context}.json").write_text(json.dumps({"url": url, "nkey": str(seed_file)} | fields))
        return cls(key, seed_file, context, url)

    def calling(self, agent="df", owner=None, signed=True):
        """A stock caller."""
        bundle = resolve_nats_connection_bundle(context=self.context, identity="signed")
        options = {name: value for name, value in bundle.connection_options.items() if name != "servers"}
        return calling(self.url, agent, owner, signer=bundle.signer if signed else None, **options)


class SigningNats(NatsServer):
    """`users` has the NKey users by name. A connection with no credentials is let in too, and cannot sign."""

    def __init__(self, program, names=("host", "alice", "bob", "carol")):
        keys = {name: new_nkey() for name in names}
        users = "".join(f"{{nkey: {key}}}, " for _, key in keys.values())
        config = f"""
            accounts: {{TEAM: {{jetstream: enabled, users: [{users}{{user: anyone, password: anyone}}]}}}}
            no_auth_user: anyone
        """
        super().__init__("-js", config=config, program=program)
        self.users = {name: NatsUser.saved(name, *pair, self.url) for name, pair in keys.items()}
