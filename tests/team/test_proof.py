"""A host uses the token only where it has seen that users are kept apart."""

import os

import pytest

from cosmo_deerflow.cli.doctor import examine
from cosmo_deerflow.errors import BadSetting, Forbidden
from cosmo_deerflow.testing import StandInGateway
from tests.harness.gateways import LOGIN, REAL_LOGIN, REAL_TOKEN, TOKEN, GatewayAt

REAL_UNPROVEN = [url for url in os.environ.get("TEST_DEERFLOW_UNPROVEN_URLS", "").split(",") if url]
STAND_INS = {"2.0": {"version": "2.0", "login": LOGIN}, "auth off": {}}


@pytest.fixture(params=[*STAND_INS, *REAL_UNPROVEN])
async def unproven(request):
    """A DeerFlow with memory on, on which the token does not keep users apart."""
    if request.param in REAL_UNPROVEN:
        yield GatewayAt(request.param, REAL_LOGIN, is_real=True, token=REAL_TOKEN)
        return
    async with StandInGateway(**STAND_INS[request.param], internal_token=TOKEN, memory=True) as standin:
        yield GatewayAt(standin.url, LOGIN, token=TOKEN)


async def problems(deerflow, nats, **settings):
    report = await examine(deerflow.settings | {"config_file": None, "owner": "me", "nats_url": nats.url} | settings)
    assert deerflow.token not in str(report)
    return report.problems


@pytest.mark.parametrize("shared_memory", [False, True])
async def test_where_users_are_not_kept_apart_the_host_says_why_and_does_not_serve(
    unproven, embed_host, shared_nats, shared_memory
):
    with pytest.raises(Forbidden, match=r"deerflow_token cannot keep callers apart: .*(2.0|auth is off).* Unset it"):
        await embed_host(unproven, deerflow_token=unproven.token, shared_memory=shared_memory)
    assert list(await problems(unproven, shared_nats, deerflow_token=unproven.token)) == ["deerflow_token"]


@pytest.mark.parametrize("login", [{}, {"deerflow_username": None, "deerflow_password": None}], ids=["login", "none"])
async def test_a_rejected_token_is_named_never_replaced_by_the_login_and_tried_again(
    embed_host, shared_nats, login, monkeypatch
):
    monkeypatch.setattr("cosmo_deerflow.threads.accounts.REFUSAL_S", 0)
    async with StandInGateway(login=LOGIN, internal_token="before", memory=True) as standin:
        deerflow, settings = GatewayAt(standin.url, LOGIN, token=TOKEN), {"deerflow_token": TOKEN, **login}
        assert list(await problems(deerflow, shared_nats, **settings)) == ["deerflow_token"]
        host = await embed_host(deerflow, shared_memory=True, **settings)
        async with host.caller() as caller:
            for standin.internal_token in "before", TOKEN, "after", TOKEN:
                heard = await caller.ask("@tokens 1")
                assert heard.text == "w0 " if standin.internal_token == TOKEN else "deerflow_token" in heard.error
        assert [run.user_id[:3] for run in standin.runs] == ["cd-"] * 2 and standin.logins == 0
        assert TOKEN not in host.log
        await host.stop()


async def test_without_a_token_the_refusal_and_doctor_name_it_first_and_say_where_it_is(
    deerflow, embed_host, shared_nats
):
    with pytest.raises(Forbidden) as refusal:
        await embed_host(deerflow)
    for text in (str(refusal.value), (await problems(deerflow, shared_nats))["conversations_private"]):
        assert text.index("deerflow_token") < text.index(".internal-auth-token") < text.index("--shared-memory")


@pytest.mark.parametrize("login", [{}, {"deerflow_username": None, "deerflow_password": None}], ids=["login", "none"])
async def test_with_the_token_doctor_passes_a_default_deerflow(deerflow, shared_nats, login):
    assert await problems(deerflow, shared_nats, deerflow_token=deerflow.token, **login) == {}


async def test_an_account_for_a_caller_needs_the_token(standin, embed_host):
    with pytest.raises(BadSetting, match=r"callers\.ann\.deerflow_user needs deerflow_token"):
        await embed_host(standin, callers={"ann": {"key": "U" + "A" * 55, "deerflow_user": "id"}})
