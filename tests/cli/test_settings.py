import pytest

from cosmo_deerflow.cli.start import start
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.loading import OTHER_ENV_NAMES, Settings, load_settings
from tests.harness.processes import ROOT, cli, cli_here

# Every key of synadia-ai-nats-deerflow-channel 0.2.0.
CHANNEL = {
    "agent": "dfx",
    "owner": "acme",
    "session": "team",
    "deerflow_url": "http://127.0.0.1:1",
    "nats_context": "prod",
    "nats_url": "nats://127.0.0.1:1",
    "deerflow_timeout_s": 5,
    "query_timeout_s": 7.5,
    "max_payload": "256KB",
    "deerflow_cookie": "access_token=a",
    "deerflow_csrf_token": "c",
    "deerflow_username": "u@example.com",
    "deerflow_password": "p",
}
TOML = "".join(f"{key} = {value!r}\n" for key, value in CHANNEL.items())
ANN, BOB = "U" + "A" * 55, "U" + "B" * 55
ANNS = f"[callers.ann]\nkey = '{ANN}'\n"


@pytest.fixture(autouse=True)
def _own_store():
    """These tests need no store, and no setting that names one."""


@pytest.fixture
def from_file(tmp_path):
    def load(content, **flags):
        (path := tmp_path / "config.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(flags, path)

    return load


@pytest.mark.parametrize(
    "text",
    [
        TOML,
        "version = 1\n" + TOML,
        "\ufeff\r\n" + TOML.replace("\n", "\r\n\r\n"),
        "".join(f"{key.upper().replace('_', '-')} = ' {value} '\n" for key, value in CHANNEL.items()) + "model = ''",
    ],
    ids=["clean", "versioned", "windows", "typed"],
)
def test_the_channels_file_reads_the_same_however_it_was_saved(from_file, text):
    assert from_file(text) == Settings(**CHANNEL)


@pytest.mark.parametrize("name", CHANNEL)
def test_each_of_the_channels_variables_works_and_the_first_wins(monkeypatch, name):
    for variable in reversed((f"COSMO_DEERFLOW_{name.upper()}", *OTHER_ENV_NAMES[name])):
        monkeypatch.setenv(variable, str(CHANNEL[name]))
        assert load_settings() == Settings(**{name: CHANNEL[name]})
        monkeypatch.setenv(variable, "!")


def test_flags_beat_the_environment_which_beats_the_file(from_file, monkeypatch):
    monkeypatch.setenv("SYNADIA_OWNER", "env")
    monkeypatch.setenv("NATS_SESSION", "env")
    monkeypatch.setenv("NATS_AGENT_TOKEN", " ")
    settings = from_file(TOML, session="flag")
    assert settings.address == "dfx.env.flag"
    assert (settings.nats_context, from_file(TOML, nats_url="nats://other").nats_context) == ("prod", None)


def test_a_callers_table_reads_the_same_however_it_was_typed(from_file):
    typed = f"\ufeff[Callers.ann]\r\n\r\nKEY = ' {ANN.lower()} '\r\nMax-Runs = '2'\r\ndeerflow_user = ''\r\n"
    assert (
        from_file(typed) == from_file(f"{ANNS}max_runs = 2") == Settings(callers={"ann": {"key": ANN, "max_runs": 2}})
    )


def test_tables_have_no_flag_and_no_variable(monkeypatch):
    assert "--callers" not in [flag for option in start.params for flag in option.opts]
    monkeypatch.setenv("COSMO_DEERFLOW_CALLERS", "ann")
    with pytest.raises(BadSetting, match="tables in the config file"):
        load_settings()


def test_no_validator_hides_another_of_the_same_name():
    names = [
        name
        for kind in Settings.__mro__
        for name in vars(kind)
        if name in Settings.__pydantic_decorators__.field_validators
    ]
    assert "_is_http" in names and len(names) == len(set(names))


def test_names_become_tokens_that_discovery_finds():
    assert Settings(owner="Ann Lee", session="Q3.Plan").address == "df.ann-lee.q3-plan"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("allowed_sender = 'x'", "did you mean allowed_senders"),
        ("owner = 'a'\nOwner = 'b'", "twice"),
        ("owner = acme", "line 1"),
        ("version = 2", "upgrade"),
        ("version = '1'", "version = 1, unquoted"),
        ("version = true", "not a whole number"),
        ("callers = 'ann'", r"headed \[callers.NAME\]"),
        (f"[callers]\nkey = '{ANN}'", r"headed \[callers.NAME\]"),
        (f"[[callers.ann]]\nkey = '{ANN}'", r"headed \[callers.NAME\]"),
        ("[callers.ann]", "callers.ann.key: Field required"),
        ("[callers.ann]\nkey = 'SUsecret'", "this is a seed"),
        (f"{ANNS}daily_token = 5", r"in \[callers.ann\], .* did you mean daily_tokens"),
        (f"{ANNS}owner = 'acme'", "move it above the first table"),
        (f"{ANNS}Key = '{BOB}'", "sets key twice"),
        (f"{ANNS}max_runs = true", "callers.ann.max_runs"),
        (f"{ANNS}deerflow_user = 'ann@example.com'", "id, not its email"),
        (f"{ANNS}[callers.bob]\nkey = '{ANN.lower()}'", "ann and bob have the same key"),
        (f"{ANNS}[callers.Ann]\nkey = '{BOB}'", "only in letter case"),
        (f"[callers.Unsigned]\nkey = '{ANN}'", "choose another"),
        (f"[callers.'a b']\nkey = '{ANN}'", "the name 'a b'"),
        ("deerflow_url = 'http://999.1.1.1'", "deerflow_url"),
        ("deerflow_url = 'http://host:70000'", "deerflow_url"),
        ("deerflow_url = 'http://'", "deerflow_url"),
        ("owner = 'a'".encode("utf-16"), "not UTF-8"),
        ("max_runs = 0", "max_runs"),
        ("max_runs = true", "max_runs"),
        ("run_timeout_s = inf", "run_timeout_s"),
        ("max_payload = '1 mega'", "max_payload"),
        ("allowed_senders = []", "allowed_senders"),
        ("allowed_senders = 'SUsecret'", "allowed_senders"),
        ("allowed_modes = 'pro, turbo'", "allowed_modes"),
        ("agent = 'DF.x'", "agent"),
        ("owner = '数据'", "owner"),
        ("namespace = 'a b>'", "namespace"),
        ("deerflow_url = 'ftp://u:secret@host'", "deerflow_url"),
        ("deerflow_url = 'http://u:12/secret@host'", "deerflow_url"),
        ('deerflow_cookie = "a=secret\\nX: 1"', "deerflow_cookie"),
        ("x = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_the_cause_and_no_secret(from_file, content, cause):
    with pytest.raises(BadSetting, match=cause) as error:
        from_file(content)
    assert "secret" not in str(error.value).replace("no_secret", "")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["start", "--owner", "me", "--query-timeout-s", "-1"], "query_timeout_s"),
        (["start", "--nats-url", "nats://127.0.0.1:1"], "--owner"),
        (["start", "--owner", "me"], "--nats-url"),
        (["start", "--owner", "me", "--nats-context", "nope"], "'nope' not found"),
        (["start", "--owner", "me", "--config-file", "missing.toml"], "missing.toml"),
        (["start", "--onwer", "me"], "--onwer"),
        (["begin"], "begin"),
    ],
)
def test_a_bad_command_line_is_one_line(args, cause):
    result = (cli if "--nats" in cause or "nope" in cause else cli_here)(*args)  # those two get as far as signals
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1) and cause in result.stderr


def test_configure_takes_every_flag_prints_the_path_and_writes_nothing(tmp_path):
    flags = [part for key, value in CHANNEL.items() for part in (f"--{key.replace('_', '-')}", value)]
    result = cli_here("configure", *flags, env={"HOME": str(tmp_path)})
    assert result.stdout == f"{tmp_path}/.config/synadia/deerflow-channel/config.toml\n"
    assert not list(tmp_path.iterdir())


def test_the_manual_lists_every_setting_and_variable():
    manual = (ROOT / "docs/settings.md").read_text()
    names = [*Settings.model_fields, *(name for names in OTHER_ENV_NAMES.values() for name in names)]
    assert [name for name in names if f"`{name}`" not in manual] == []
