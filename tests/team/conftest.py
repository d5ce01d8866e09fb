import pytest

from tests.harness.processes import ROOT, NatsServer
from tests.harness.signing import NatsUser, new_nkey

CALLERS = ("alice", "bob", "carol")


@pytest.fixture
def team_nats(nats_210):
    """A server on the very config that docs/team.md gives. `users` has its four users."""
    keys = {name: new_nkey() for name in ("host", *CALLERS)}
    env = {f"{name.upper()}_KEY": key for name, (_, key) in keys.items()}
    with NatsServer("-c", ROOT / "deploy/nats-team.conf", program=nats_210, env=env) as server:
        server.users = {name: NatsUser.saved(name, *pair, server.url) for name, pair in keys.items()}
        yield server
