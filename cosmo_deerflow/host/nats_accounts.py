"""The accounts of a team's nats-server, written from the list of callers.

Stock Synadia callers all listen under `_INBOX.agents.`, so in one account each could read the others' replies. Here
each has an account of its own, and imports only what it takes to call the host.
"""

import re
from pathlib import Path

from cosmo_deerflow.bus.credentials import credentials_for
from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.jobs.scheduler import MAX_WAIT_S
from cosmo_deerflow.settings.loading import Settings

FILE_NAME = "nats-accounts.conf"
HEADER = "# Written by `cosmo-deerflow callers` from the config file beside it. Changes made here are lost.\n"
HOSTS = "DEERFLOW"


def path_beside(config_file: Path) -> Path:
    return config_file.with_name(FILE_NAME)


def accounts_text(settings: Settings) -> str | None:
    """What nats-server's config includes within `accounts: {}`. It holds no secret.

    None if the host has no plain NKey: its NATS then keeps its users in some other way.
    """
    credentials = credentials_for(settings)
    if not (credentials.signer and "nkeys_seed_str" in credentials.connect):
        return None
    host_key = credentials.signer.public_key
    names = {key: f"sender-{key[-8:]}" for key in settings.allowed_senders or () if key != host_key}
    for name, caller in settings.callers.items():
        if caller.key == host_key:
            raise BadSetting(f"{name} has the host's own key, and could read everything: make them another")
        # The suffix keeps apart two names that differ only in what an account's name cannot hold.
        names[caller.key] = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)}-{caller.identity[-8:]}"
    shared = _shared(settings, credentials.connect.get("inbox_prefix", "_INBOX"))
    exports = [f'{{{kind}: "{subject}"{options}}}' for kind, subject, options in shared]
    imports = [f'{{{kind}: {{account: {HOSTS}, subject: "{subject}"}}}}' for kind, subject, _ in shared]
    accounts = [_account(HOSTS, host_key, "jetstream: enabled, exports", exports)]
    accounts += (_account(name, key, "imports", imports) for key, name in names.items())
    return "\n".join([HEADER, *accounts])


def names_in(text: str) -> set[str]:
    """The accounts of a text that `accounts_text` gave."""
    return set(re.findall(r'(?m)^"(.+?)":', text))


def problem(path: Path, settings: Settings) -> str | None:
    """What is wrong with the file at `path`, if it is not what these settings make."""
    try:
        if path.read_text("utf-8", "replace") == accounts_text(settings):
            return None
    except BadSetting as error:
        return error.message
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return f"{path} does not match the settings: run `cosmo-deerflow callers sync`, and reload NATS"


def _shared(settings: Settings, inbox_prefix: str) -> list[tuple[str, str, str]]:
    """The kind, the subject and the export's options of all that callers get. A service gives no way to listen."""
    # NATS cuts a reply off this long after its prompt, which may follow a job through the queue and its run.
    hours = int((MAX_WAIT_S + settings.run_timeout_s) // 3600) + 1
    return [
        ("service", "agents.prompt.>", f', response_type: stream, response_threshold: "{hours}h"'),
        ("service", "agents.status.>", ""),
        ("service", "$SRV.*.agents", ", response_type: stream"),  # every replica answers a discovery
        ("service", "$SRV.*.agents.*", ""),
        ("service", f"{inbox_prefix}.agents.*", ""),  # answers to questions
        *([("service", f"$O.{settings.object_store}.>", "")] if settings.object_store else []),
        ("stream", "agents.hb.>", ""),
    ]


def _account(name: str, key: str, lead: str, entries: list[str]) -> str:
    listed = "".join(f"  {entry}\n" for entry in entries)
    return f'"{name}": {{users: [{{nkey: {key}}}], {lead}: [\n{listed}]}}\n'
