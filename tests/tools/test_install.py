"""`tools --install`, what `doctor` makes of it, and the settings that need it."""

import json

import pytest

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.loading import load_settings
from cosmo_deerflow.testing import StandInGateway
from cosmo_deerflow.tools import interceptor
from cosmo_deerflow.tools.install import BUILDER, CONFIG_VARIABLE, MARK, SERVER_NAME, install, installed_at
from cosmo_deerflow.tools.server import own_database
from tests.client.running import piped
from tests.tools.conftest import entry_of
from tests.tools.test_server import problems_of


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv(CONFIG_VARIABLE, raising=False)
    (tmp_path / "backend/app/gateway").mkdir(parents=True)
    return tmp_path


async def test_install_keeps_what_is_there_and_can_be_run_twice(checkout):
    ours = {"type": "http", "url": "http://host.docker.internal:8770/mcp", "headers": {"Authorization": "$T"}}
    theirs = {"mcpServers": {"gît": {"command": "npx"}, "bus": ours}, "skills": {"a": {}}, "mcpInterceptors": "x:y"}
    (path := checkout / "extensions_config.json").write_text("\ufeff" + json.dumps(theirs, indent=1), newline="\r\n")
    assert (await piped("tools", "--install", str(checkout))).out.count(b"Wrote ") == 2
    bus = ours | {"enabled": True, "headers": {"Authorization": "$T", MARK: "1"}}
    servers = theirs["mcpServers"] | {"bus": bus}
    assert json.loads(path.read_text()) == theirs | {"mcpServers": servers, "mcpInterceptors": ["x:y", BUILDER]}
    module = (checkout / "backend/cosmo_deerflow_interceptor.py").read_bytes()
    assert module == (await piped("tools", "--print-interceptor")).out and interceptor.SERVER_NAME == SERVER_NAME
    assert install(checkout, load_settings()) == []


@pytest.mark.parametrize("config", ["{", "[]", '{"mcpServers": 1}', '{"mcpServers": {"bus": {"command": "npx"}}}'])
def test_a_config_that_cannot_be_merged_is_named_and_nothing_changes(checkout, config):
    (path := checkout / "backend/extensions_config.json").write_text(config)
    with pytest.raises(BadSetting, match=r"extensions_config\.json"):
        install(checkout, load_settings())
    assert (path.read_text(), [file for file in checkout.rglob("*") if file.is_file()]) == (config, [path])
    with pytest.raises(BadSetting, match="no checkout"):
        install(checkout / "backend", load_settings())


def test_the_file_that_deerflows_variable_names_is_the_one_that_is_changed_and_checked(checkout, monkeypatch):
    named, unread, settings = checkout / "elsewhere.json", checkout / "extensions_config.json", load_settings()
    install(checkout, settings)
    monkeypatch.setenv(CONFIG_VARIABLE, str(named))
    with pytest.raises(BadSetting, match=f"{CONFIG_VARIABLE} names .* no file"):
        install(checkout, settings)
    for path in named, unread:
        path.write_text("{}")
    with pytest.raises(BadSetting, match=r"missing from .*elsewhere\.json"):
        installed_at(settings)
    assert install(checkout, settings) == [named] and BUILDER in named.read_text()
    monkeypatch.delenv(CONFIG_VARIABLE)  # `doctor` may run without it
    assert installed_at(settings)
    named.write_text("{}")
    with pytest.raises(BadSetting, match=r"missing from .*elsewhere\.json"):
        installed_at(settings)


async def test_doctor_finds_an_interceptor_that_is_missing_dropped_or_not_loaded(checkout, serve, team):
    async with StandInGateway() as gateway:
        server = await serve(deerflow_url=gateway.url, tools={"notes": {"engram": "notes", "open": False}})

        async def problem():
            return (await problems_of(server.settings))["tools_interceptor"]

        gateway.mcp_servers = {"bus": entry_of(server.settings) | {"headers": {"Authorization": "t"}}}
        assert "made without the interceptor" in await problem()
        install(checkout, server.settings)
        assert await problem() is None
        await server.error("notes", query="anvils")
        assert "named no thread" in await problem()
        (checkout / "extensions_config.json").write_text("{}")
        assert "toggles a skill" in await problem()


@pytest.mark.parametrize("store", [None, "sqlite:///:memory:"])
def test_a_server_by_itself_needs_the_hosts_store_unless_every_tool_is_open(store, monkeypatch):
    monkeypatch.delenv("COSMO_DEERFLOW_JOB_STORE")
    assert own_database(load_settings({"job_store": store, "tools": {"a": {"neuron": "a", "open": True}}})) is None
    with pytest.raises(BadSetting, match="job_store"):
        own_database(load_settings({"job_store": store, "tools": {"a": {"neuron": "a"}}}))


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        *(({"input_schema": {"properties": {name: {}}}}, f"named {name}") for name in ("config", "runtime", "self")),
        ({"input_schema": {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"required": ["run_manager"]}}}}, "run_m"),
        ({"callers": ["alise"]}, "no caller 'alise'"),
        ({"callers": []}, "callers"),
        ({"callers": ["workflow"], "open": True}, "cannot go with callers"),
    ],
)
def test_a_tool_that_could_not_work_is_refused_when_the_config_loads(tool, cause):
    with pytest.raises(BadSetting, match=cause):
        load_settings({"tools": {"a": {"neuron": "a"} | tool}})
    assert load_settings(
        {"tools": {"a": {"neuron": "a", "input_schema": {"properties": {"x": {"properties": {"config": {}}}}}}}}
    )
