"""`callers` and `nkey`: what they write, and what they refuse."""

import json
import stat
import subprocess
import tomllib

import pytest

from cosmo_deerflow.bus.credentials import credentials_for
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.host import nats_accounts
from cosmo_deerflow.settings.loading import CONFIG_VARIABLE, load_settings
from tests.harness.processes import cli_here
from tests.harness.signing import new_nkey

(HOST_SEED, HOST), (SEED, A), (_, B), (_, C), (_, D) = (new_nkey() for _ in range(5))
TOP = '# Our team\nowner = "acme"  # not the OS user\nnats_url = "nats://127.0.0.1:1"\nnats_nkey = "host.nk"\n'
TABLES = f'''
[callers.alice]  # the boss
key = "{A}"
max_runs = 3

[callers.bob]
key = "{B}"  # his laptop

# Only Alice may search
[tools.notes]
engram = "notes"
callers = ["alice"]
'''
LAYOUTS = {
    "tables": TABLES,
    "apart": f'[callers.bob]\nkey = "{B}"\n[tools.notes]\nengram = "notes"\n[callers.alice]\nkey = "{A}"',
    "dotted": f'callers.alice.key = "{A}"\ncallers.bob.key = "{B}"\n',
    "inline": f'callers = {{alice = {{key = "{A}"}}, bob = {{key = "{B}"}}}}\n',
    "one table": f'[callers]\nalice = {{key = "{A}"}}\nbob.key = "{B}"\n',
    "upper case": f'[Callers.Alice]\nKEY = "{A.lower()}"\n[Callers.bob]\nKey = "{B}"\n',
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NATS_CONFIG_HOME", str(tmp_path / "nats"))
    monkeypatch.setenv(CONFIG_VARIABLE, str(path := tmp_path / "config.toml"))
    (tmp_path / "host.nk").write_text(HOST_SEED)
    path.write_text(TOP + TABLES)
    return path


def done(*args):
    result = cli_here(*args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_callers_are_added_rekeyed_and_removed_however_the_file_lists_them(config, layout, nats_210):
    config.write_text(TOP + LAYOUTS[layout])
    done("callers", "add", "zoë.o@acme", C.lower())
    done("callers", "rekey", "ALICE", D)
    assert done("callers", "remove", "bob").endswith(f"cosmo-deerflow erase {B}\n")
    assert load_settings().identities == {D: A, C: C}
    accounts = config.with_name("nats-accounts.conf").read_text()
    assert [key in accounts for key in (HOST, C, D, A, B, HOST_SEED)] == [True] * 3 + [False] * 3
    config.with_name("nats.conf").write_text('accounts: {\ninclude "nats-accounts.conf"\n}\n')
    assert subprocess.run([nats_210, "-t", "-c", "nats.conf"], capture_output=True).returncode == 0


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_the_file_keeps_its_comments_line_ends_mode_and_link(config, bom, newline):
    config.rename(real := config.with_name("real.toml"))
    config.symlink_to(real)
    real.write_text(bom + TOP + TABLES, newline=newline)
    real.chmod(0o640)
    done("callers", "add", "carol", C)
    done("callers", "remove", "bob")
    kept = TABLES.replace(f'[callers.bob]\nkey = "{B}"  # his laptop\n\n', "")
    assert real.read_bytes().decode() == f'{bom}{TOP}{kept}\n[callers.carol]\nkey = "{C}"\n'.replace("\n", newline)
    assert (config.is_symlink(), mode(real), mode(config.with_name("nats-accounts.conf"))) == (True, 0o640, 0o644)


def test_the_first_key_outlasts_every_later_one_and_a_command_can_be_repeated(config):
    for key in C, D, D:
        done("callers", "rekey", "alice", key)
    assert "again" not in done("callers", "add", "bob", B) and "reload NATS again" in done("callers", "add", "eve", C)
    assert tomllib.loads(config.read_text())["callers"]["alice"] == {"key": D, "max_runs": 3, "first_key": A}
    assert {load_settings().caller_named(name).sender for name in ("alice", A, D)} == {A}
    for args in ("add", "mallory", A), ("rekey", "bob", A), ("rekey", "alice", A):
        assert cli_here("callers", *args).returncode == 2
    with pytest.raises(BadSetting, match="replaced key of alice"):
        load_settings({"allowed_senders": [A]})


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["add", "carol"], "a NAME and a KEY"),
        (["add", "carol", SEED], "a seed"),
        (["add", SEED, "carol"], "a seed"),
        (["add", "carol", C[:9] + ("A" if C[9] != "A" else "B") + C[10:]], "mistyped"),
        (["add", "carol", C, "dave", A], "the same key"),
        (["add", "carol", HOST], "the host's own key"),
        (["add", "Bob", C], "callers rekey"),
        (["add", "unsigned", C], "choose another"),
        (["add", 'a"]\n[b', C], "must be 1 to 64"),
        (["remove", "bobb"], "did you mean bob"),
        (["remove", "alice"], "tools.notes.callers"),
        (["rekey", "alice", B], "the same key"),
        (["sync", "--config-file", "absent.toml"], "cannot be read"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(config, args, cause):
    refused = cli_here("callers", *args)
    assert (refused.returncode, refused.stderr.count("\n"), SEED in refused.stderr) == (2, 1, False)
    assert cause in refused.stderr and config.read_text() == TOP + TABLES
    assert sorted(path.name for path in config.parent.iterdir()) == ["config.toml", "host.nk"]


def test_the_last_caller_stays_since_anyone_could_then_call(config):
    config.write_text(TOP)
    done("callers", "add", "alice", A)
    assert "anyone may call" in cli_here("callers", "remove", "alice").stderr and load_settings().callers


def test_accounts_that_are_stale_are_named_and_anothers_file_is_left_alone(config):
    done("callers", "sync")
    accounts = nats_accounts.path_beside(config)
    config.write_text(f'object_store = "files"\n{TOP}{TABLES}')
    assert "callers sync" in nats_accounts.problem(accounts, load_settings())
    done("callers", "sync")
    assert nats_accounts.problem(accounts, load_settings()) is None and "$O.files.>" in accounts.read_text()
    accounts.write_text("mine")
    assert "move it away" in cli_here("callers", "remove", "bob").stderr
    assert (accounts.read_text(), "bob" in load_settings().callers) == ("mine", True)


def test_a_host_with_no_nkey_gets_its_list_changed_and_no_accounts(config):
    config.write_text(TOP.replace('nats_nkey = "host.nk"', ""))
    assert "change NATS's users yourself" in done("callers", "add", "alice", A)
    assert load_settings().identities == {A: A} and not nats_accounts.path_beside(config).exists()


def test_nkey_makes_a_private_seed_once_and_a_context_that_signs_with_it(config):
    config.write_text("")
    key, context = (
        done("nkey", "a.nk", "--nats-url", "tls://nats.test").strip(),
        config.parent / "nats/context/team.json",
    )
    assert done("nkey", "a.nk").strip() == key and (mode(config.with_name("a.nk")), mode(context)) == (0o600, 0o600)
    assert credentials_for(load_settings({"nats_context": "team"})).signer.public_key == key
    assert credentials_for(load_settings({"nats_context": "team", "nats_nkey": "host.nk"})).signer.public_key == HOST

    context.write_text(json.dumps(json.loads(context.read_text()) | {"description": "Ours"}))
    assert done("nkey", "b.nk", "--nats-url", "tls://nats.test").strip() != key == done("nkey", "a.nk").strip()
    saved = {"url": "tls://nats.test", "nkey": str(config.with_name("b.nk")), "description": "Ours"}
    for args in ["c.nk", "--nats-url", "nats://other.test"], ["c.nk", "--nats-url", "nats://u:hush@a"], [config.name]:
        refused = cli_here("nkey", *args)
        assert (refused.returncode, refused.stderr.count("\n"), "hush" in refused.stderr) == (2, 1, False)
    assert json.loads(context.read_text()) == saved and not config.with_name("c.nk").exists()


def test_a_seed_given_in_place_of_its_file_is_not_quoted(config):
    with pytest.raises(BadSetting, match=r"\[SEED\] cannot be read"):
        credentials_for(load_settings({"nats_nkey": SEED}))
