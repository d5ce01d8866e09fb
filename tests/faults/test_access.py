"""Who may call, and how the host logs in to NATS."""

import asyncio
import base64
import json
import os
import ssl

import nats
import nkeys
import pytest
import trustme
from synadia_ai import agents as sdk

from tests.harness.callers import calling
from tests.harness.processes import NatsServer, cli


def new_key(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    return nkeys.from_seed(bytearray(seed))


class Sender:
    """Signs by hand: stock callers cannot on servers before 2.10."""

    def __init__(self):
        key = new_key(nkeys.PREFIX_BYTE_USER)
        self.user, self._signer = key.public_key.decode(), sdk.signer_from_seed(key.seed.decode())

    async def ask(self, caller, text):
        subject, inbox = caller.agent.prompt_subject, await caller.nc.subscribe(caller.nc.new_inbox())
        identity = sdk.AgentId.new("$G", self.user)
        header = await sdk.sign_sender_header(signer=self._signer, id=identity, sub=subject, payload=text.encode())
        signed = {sdk.AGENT_SENDER_HEADER: sdk.serialize_sender_header(header)}
        await caller.nc.publish(subject, text.encode(), reply=inbox.subject, headers=signed)
        heard = {"response": "", "status": ""}
        while (message := await inbox.next_msg(30)).data or message.headers:
            if message.headers:
                return int(message.headers["Nats-Service-Error-Code"])
            chunk = json.loads(message.data)
            heard[chunk["type"]] += chunk["data"]
        return heard


async def test_only_listed_senders_are_served_and_each_apart(standin, start_host, nats_server):
    ann, bob, eve = Sender(), Sender(), Sender()
    await start_host(standin, "--allowed-senders", f"{ann.user}, {bob.user}")
    async with calling(nats_server.url) as caller:
        unsigned = await caller.nc.request(caller.agent.prompt_subject, b"hi")
        assert (unsigned.headers["Nats-Service-Error-Code"], await eve.ask(caller, "hi")) == ("401", 403)
        assert standin.runs == []
        await ann.ask(caller, "/continue notes I am Ann")
        assert "Ann" in (await ann.ask(caller, "/continue notes @history"))["response"]
        assert "Ann" not in (await bob.ask(caller, "/continue notes @history"))["response"]
        run = json.JSONDecoder().raw_decode((await ann.ask(caller, "hi"))["status"].partition("run:")[2])[0]
        for text in (f"/result {run['handle']}", f"/stop {run['handle']}", f"/continue {run['conversation']} hi"):
            assert await bob.ask(caller, text) == 404


def jwt(issuer, subject, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    signed = b".".join(part(json.dumps(item).encode()) for item in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + part(issuer.sign(signed))).decode()


async def serves(run_command, standin, flags, url, env=None, **connect):
    host = await run_command("start", "--owner", "me", "--deerflow-url", standin.url, *flags, env=env)
    async with calling(url, **connect) as caller:
        assert (await caller.ask("@tokens 1")).answer == "w0 "
    return host


@pytest.mark.parametrize(
    ("server_flags", "userinfo", "connect"),
    [
        (["--auth", "s3cret"], "s3cret", {"token": "s3cret"}),
        (["--user", "me", "--pass", "s3cret/,"], "me:s3cret%2F%2C", {"user": "me", "password": "s3cret/,"}),
    ],
    ids=["token", "password"],
)
async def test_credentials_in_the_url_work_and_are_never_shown(run_command, standin, server_flags, userinfo, connect):
    with NatsServer(*server_flags) as server:
        url = server.url.replace("//", f"//{userinfo}@")
        host = await serves(run_command, standin, ["--nats-url", url], server.url, **connect)
        wrong = await asyncio.to_thread(cli, "start", "--owner", "me", "--nats-url", url.replace("s3cret", "s3cret2"))
    assert wrong.returncode == 1 and "rejected the credentials" in wrong.stderr
    assert "s3cret" not in host.log + wrong.stderr


async def test_a_creds_file_works(run_command, standin, tmp_path):
    operator, account, user = map(
        new_key, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    no_limits = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = jwt(operator, account, type="account", limits=no_limits | {"conn": -1, "wildcards": True})
    parts = {"NATS USER JWT": jwt(account, user, type="user", **no_limits), "USER NKEY SEED": user.seed.decode()}
    creds = tmp_path / "me.creds"
    creds.write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n" for name, text in parts.items())
    )
    config = f"""operator: {jwt(operator, operator, type="operator")}
        resolver: MEMORY
        resolver_preload: {{ {account.public_key.decode()}: {account_jwt} }}"""
    with NatsServer(config=config) as server:
        env = {"NATS_URL": server.url, "NATS_CREDS": str(creds)}
        await serves(run_command, standin, [], server.url, env, user_credentials=str(creds))
        with pytest.raises(nats.errors.Error):
            await nats.connect(server.url, allow_reconnect=False)


@pytest.mark.parametrize("through", ["flags", "named-context", "selected-context"])
async def test_tls_with_a_private_ca_works(run_command, standin, tmp_path, through):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    with NatsServer("--tls", "--tlscert", pem, "--tlskey", pem, "--auth", "s3cret") as server:
        url = server.url.replace("nats:", "tls:")
        (contexts := tmp_path / "nats/context").mkdir(parents=True)
        (contexts / "prod.json").write_text(json.dumps({"url": url, "ca": str(ca), "token": "s3cret", "cert": ""}))
        (tmp_path / "nats/context.txt").write_text("prod\n")
        flags = {
            "flags": ["--nats-url", url.replace("//", "//s3cret@"), "--nats-ca-file", ca],
            "named-context": ["--nats-context", "prod"],
            "selected-context": [],
        }[through]
        tls = ssl.create_default_context(cafile=ca)
        await serves(run_command, standin, flags, url, {"XDG_CONFIG_HOME": str(tmp_path)}, tls=tls, token="s3cret")
