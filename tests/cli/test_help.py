"""Each command's help speaks of that command."""

import re

import pytest

from cosmo_deerflow.cli.main import COMMANDS, group


def helps_of(*names):
    """The help of each of a command's flags."""
    command = group
    for name in names:
        command = command.get_command(None, name)
    return {param.opts[0]: param.help or "" for param in command.params if param.param_type_name == "option"}


@pytest.mark.parametrize("command", ["ask", "chat", "jobs", "jobs show", "jobs export", "jobs delete"])
def test_a_callers_flags_say_which_agent_is_called(command):
    helps = helps_of(*command.split())
    assert helps["--owner"] == "The owner of the agent to call. Default: any, if only one matches."
    assert helps["--session"] == "The named session to call. Default: the agent that has none."
    assert "nats://127.0.0.1:4222" in helps["--nats-url"]


@pytest.mark.parametrize("command", COMMANDS)
def test_no_help_speaks_of_a_flag_that_its_command_lacks(command):
    helps = helps_of(command)
    assert set(re.findall(r"With (--(?!no-)[\w-]+)", " ".join(helps.values()))) <= set(helps)


@pytest.mark.parametrize(
    ("command", "flag", "hosts_words"),
    [
        ("tools", "--job-store", "state folder"),
        ("tools", "--drain-s", "runs"),
        ("demo", "--deerflow-url", "localhost"),
        ("attach", "--query-timeout-s", "Synadia caller"),
        ("attach", "--max-runs", "detached"),
    ],
)
def test_a_flag_that_means_something_else_than_for_start_says_so(command, flag, hosts_words):
    assert hosts_words in helps_of("start")[flag] and hosts_words not in helps_of(command)[flag]
