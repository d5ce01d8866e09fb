"""Who may call, and how the host logs in to NATS."""

import asyncio
import base64
import io
import json
import os
import signal
import ssl
from contextlib import asynccontextmanager

import nats
import nkeys
import pytest
import trustme
import uvloop
from synadia_ai import agents as sdk

from cosmo_deerflow.bus.connection import NatsConnection, confirm
from cosmo_deerflow.bus.credentials import credentials_for
from cosmo_deerflow.bus.objects import CHUNK_BYTES, Bucket
from cosmo_deerflow.errors import BadInput, BadSetting, Unreachable
from cosmo_deerflow.settings.common import NatsSettings
from tests.harness.callers import calling
from tests.harness.processes import NatsServer, cli, free_port


def new_key(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    return nkeys.from_seed(bytearray(seed))


class Sender:
    """Signs by hand: stock callers cannot on servers before 2.10."""

    def __init__(self):
        key = new_key(nkeys.PREFIX_BYTE_USER)
        self.user, self._signer = key.public_key.decode(), sdk.signer_from_seed(key.seed.decode())

    async def ask(self, caller, text, sign=True):
        subject, inbox = caller.agent.prompt_subject, await caller.nc.subscribe(caller.nc.new_inbox())
        identity = sdk.AgentId.new("$G", self.user)
        header = await sdk.sign_sender_header(signer=self._signer, id=identity, sub=subject, payload=text.encode())
        signed = {sdk.AGENT_SENDER_HEADER: sdk.serialize_sender_header(header)}
        await caller.nc.publish(subject, text.encode(), reply=inbox.subject, headers=signed if sign else None)
        heard = {"response": "", "status": ""}
        while (message := await inbox.next_msg(30)).data or message.headers:
            if message.headers:
                return int(message.headers["Nats-Service-Error-Code"])
            chunk = json.loads(message.data)
            heard[chunk["type"]] += chunk["data"]
        return heard


async def test_only_listed_senders_are_served_and_each_apart(standin, embed_host):
    ann, bob, eve = Sender(), Sender(), Sender()
    host = await embed_host(standin, allowed_senders=f"{ann.user}, {bob.user}")
    async with host.caller() as caller:
        assert (await eve.ask(caller, "hi", sign=False), await eve.ask(caller, "hi")) == (401, 403)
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


async def serves(embed_host, standin, url, connect, **settings):
    host = await embed_host(standin, **{"nats_url": None} | settings)
    async with calling(url, **connect) as caller:
        assert (await caller.ask("@tokens 1")).answer == "w0 "
    return host


@pytest.fixture
def context(tmp_path, monkeypatch):
    """Saves the NATS context `prod`, and selects it."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "nats/context").mkdir(parents=True)
    (tmp_path / "nats/context.txt").write_text("prod\n")
    return lambda **fields: (tmp_path / "nats/context/prod.json").write_text(json.dumps(fields, default=str))


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    return ca, pem


@pytest.fixture
def operated(tmp_path):
    """The config of a server that wants JWTs, and one user's JWT, seed and credentials file."""
    operator, account, user = map(
        new_key, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    no_limits = {"subs": -1, "data": -1, "payload": -1}
    account_jwt = jwt(operator, account, type="account", limits=no_limits | {"conn": -1, "wildcards": True})
    user_jwt = jwt(account, user, type="user", bearer_token=True, **no_limits)
    parts = {"NATS USER JWT": jwt(account, user, type="user", **no_limits), "USER NKEY SEED": user.seed.decode()}
    creds = tmp_path / "me.creds"
    creds.write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n" for name, text in parts.items())
    )
    config = f"""operator: {jwt(operator, operator, type="operator")}
        resolver: MEMORY
        resolver_preload: {{ {account.public_key.decode()}: {account_jwt} }}"""
    logins = {
        "bearer": {"user_jwt": user_jwt},
        "seeded": {"user_jwt": parts["NATS USER JWT"], "user_seed": user.seed.decode()},
        "creds": {"creds": creds},
    }
    return config, creds, logins


@pytest.mark.parametrize(
    ("server_flags", "userinfo", "connect"),
    [
        (["--auth", "s3cret"], "s3cret", {"token": "s3cret"}),
        (["--user", "me", "--pass", "s3cret/,"], "me:s3cret%2F%2C", {"user": "me", "password": "s3cret/,"}),
    ],
    ids=["token", "password"],
)
async def test_credentials_in_the_url_work_and_are_never_shown(embed_host, standin, server_flags, userinfo, connect):
    with NatsServer(*server_flags) as server:
        url = server.url.replace("//", f"//{userinfo}@")
        host = await serves(embed_host, standin, server.url, connect, nats_url=url)
        await host.stop()
        wrong = await asyncio.to_thread(cli, "start", "--owner", "me", "--nats-url", url.replace("s3cret", "s3cret2"))
    assert wrong.returncode == 1 and "rejected the credentials" in wrong.stderr
    assert "s3cret" not in host.log + wrong.stderr


async def test_a_creds_file_works(embed_host, standin, operated, monkeypatch):
    config, creds, _ = operated
    with NatsServer(config=config) as server:
        monkeypatch.setenv("NATS_URL", server.url)
        monkeypatch.setenv("NATS_CREDS", str(creds))
        await (await serves(embed_host, standin, server.url, {"user_credentials": str(creds)})).stop()
        with pytest.raises(nats.errors.Error):
            await nats.connect(server.url, allow_reconnect=False)


@pytest.mark.parametrize("through", ["flags", "named-context", "selected-context"])
async def test_tls_with_a_private_ca_works(embed_host, standin, certificates, context, through):
    ca, pem = certificates
    with NatsServer("--tls", "--tlscert", pem, "--tlskey", pem, "--auth", "s3cret") as server:
        url = server.url.replace("nats:", "tls:")
        context(url=url, ca=ca, token="s3cret", cert="", description="ours", socks_proxy="")
        settings = {
            "flags": {"nats_url": url.replace("//", "//s3cret@"), "nats_ca_file": ca},
            "named-context": {"nats_context": "prod"},
            "selected-context": {},
        }[through]
        connect = {"tls": ssl.create_default_context(cafile=ca), "token": "s3cret"}
        await (await serves(embed_host, standin, url, connect, **settings)).stop()


@asynccontextmanager
async def connected(**settings):
    link = NatsConnection(NatsSettings(**settings))
    try:
        await link.connect()
        yield link
    finally:
        await link.aclose()


@pytest.mark.parametrize("login", ["bearer", "seeded", "creds"])
async def test_a_context_keeps_its_jwt_beside_a_ca_and_signs_if_it_has_a_seed(operated, certificates, context, login):
    (config, _, logins), (ca, pem) = operated, certificates
    with NatsServer("--tls", "--tlscert", pem, "--tlskey", pem, config=config) as server:
        context(url=server.url, ca=ca, inbox_prefix="_INBOX_me", **logins[login])
        async with connected() as link:
            assert link.nc.is_connected and (link.signer is None) == (login == "bearer")
            assert link.inbox_prefix == "_INBOX_me" and link.nc.new_inbox().startswith("_INBOX_me.")


async def test_a_context_keeps_its_client_certificate_beside_nats_ca_file(certificates, context):
    ca, pem = certificates
    with NatsServer("--tlsverify", "--tlscert", pem, "--tlskey", pem, "--tlscacert", ca) as server:
        context(url=server.url, cert=pem, key=pem)
        async with connected(nats_ca_file=ca) as link:
            assert link.nc.is_connected


@pytest.mark.parametrize(("field", "form"), [("jetstream_domain", "{}"), ("jetstream_api_prefix", "$JS.{}.API")])
async def test_a_context_says_which_jetstream_holds_the_bucket(context, field, form):
    with NatsServer(config="jetstream {domain: hub}") as server:
        context(url=server.url, **{field: form.format("hub")})
        async with connected() as link:
            await Bucket("up", link.connect).open()
            assert (await link.jetstream().account_info()).streams == 1
        context(url=server.url, **{field: form.format("leaf")})
        async with connected() as link:
            with pytest.raises(BadSetting, match="JetStream"):
                await Bucket("up", link.connect).open()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"socks_proxy": "socks5://me:s3cret@127.0.0.1:1"}, "socks_proxy"),
        ({"nsc": "nsc://a/b/c"}, "'nsc', which"),
        ({"windows_cert_store": "user"}, "windows_cert_store"),
        ({"jetstream_domain": "a", "jetstream_api_prefix": "b"}, "keep one"),
        ({"key": "key.pem"}, "key without cert"),
        ({"user_seed": "s3cret"}, "user_seed without user_jwt"),
        ({"token": ["s3cret"]}, "bad field: token"),
        ({"ca": "missing.pem"}, "TLS file"),
    ],
)
def test_a_context_field_that_cannot_be_honoured_is_an_error(context, fields, cause):
    context(url="nats://127.0.0.1:1", **fields)
    with pytest.raises(BadSetting, match=cause) as error:
        credentials_for(NatsSettings())
    assert "s3cret" not in str(error.value)


def test_an_unreachable_websocket_server_is_one_line():
    result = cli("start", "--owner", "me", "--nats-url", f"ws://127.0.0.1:{free_port()}")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "is unreachable" in line


async def test_a_web_server_in_place_of_nats_is_named(standin):
    with pytest.raises(Unreachable, match="not NATS's WebSocket port"):
        await NatsConnection(NatsSettings(nats_url=standin.url.replace("http:", "ws:"))).connect()


async def test_what_a_bucket_stores_is_an_ordinary_object(shared_nats):
    async with connected(nats_url=shared_nats.url) as link:
        bucket = Bucket("ordinary", link.connect)
        store = await bucket.open()
        for content in (b"", os.urandom(300_000)):
            assert (await store.get(await bucket.put(io.BytesIO(content)))).data == content


@pytest.mark.slow
async def test_a_chunk_may_take_as_long_as_a_slow_uplink_needs():
    with NatsServer("-js") as server:
        async with connected(nats_url=server.url) as link:
            bucket, content = Bucket("slow", link.connect), os.urandom(CHUNK_BYTES)
            store = await bucket.open()
            server.child.process.send_signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(6, server.child.process.send_signal, signal.SIGCONT)
            name = await bucket.put(io.BytesIO(content))
            assert (await store.get_info(name)).size == len(content)


async def test_an_object_described_with_a_wildcard_neither_reads_nor_deletes_others(shared_nats):
    async with connected(nats_url=shared_nats.url) as link:
        bucket = Bucket("described", link.connect)
        store = await bucket.open()
        theirs = await store.put("theirs", b"private")
        forged = json.dumps(theirs.as_dict() | {"name": "mine", "nuid": "*"}).encode()
        await link.jetstream().publish(f"$O.described.M.{base64.urlsafe_b64encode(b'mine').decode()}", forged)
        with pytest.raises(BadInput, match="plain object"):
            await bucket.fetch("mine", io.BytesIO())
        await bucket.delete("mine")
        assert (await store.get("theirs")).data == b"private"


def test_a_socket_that_has_just_closed_under_uvloop_is_a_nats_error(shared_nats):
    async def confirm_after_the_close():
        async with connected(nats_url=shared_nats.url) as link:
            link.nc._transport._io_writer.transport.abort()
            with pytest.raises(nats.errors.Error):
                await confirm(link.nc, 1)

    uvloop.run(confirm_after_the_close())
