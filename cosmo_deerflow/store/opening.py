"""Which database the setting `job_store` names."""

from importlib.util import find_spec
from pathlib import Path

from cosmo_deerflow.errors import BadSetting
from cosmo_deerflow.settings.loading import default_job_store
from cosmo_deerflow.settings.runs import SQLITE, RunSettings
from cosmo_deerflow.store.database import Database
from cosmo_deerflow.store.sqlite import MEMORY, Sqlite

__all__ = ["Database", "database_at", "database_for", "is_shared", "store_url"]


def is_shared(settings: RunSettings) -> bool:
    """Whether `job_store` names a store that another process finds too."""
    return bool(settings.job_store and settings.job_store.get_secret_value() != SQLITE + MEMORY)


def database_for(settings: RunSettings) -> Database:
    """It is not opened yet."""
    if settings.job_queue and not settings.job_store:
        raise BadSetting("job_queue needs job_store to be set, since a waiting job exists only there").then(
            "Name a file on a disk that is kept, as in sqlite:////var/lib/cosmo-deerflow/jobs.db, or PostgreSQL"
        )
    return database_at(store_url(settings))


def store_url(settings: RunSettings) -> str:
    return settings.job_store.get_secret_value() if settings.job_store else default_job_store(settings)


def database_at(url: str) -> Database:
    if url.startswith(SQLITE):
        path = url.removeprefix(SQLITE)
        return Sqlite(path if path == MEMORY else str(Path(path).expanduser().absolute()))
    if not find_spec("asyncpg"):
        raise BadSetting("A job_store in PostgreSQL needs the `postgres` extra: pip install 'cosmo-deerflow[postgres]'")
    from cosmo_deerflow.store.postgres import Postgres

    return Postgres(url)
