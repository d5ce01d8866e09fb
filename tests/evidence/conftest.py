from tests.jobs.conftest import _quick_housekeeping, doomed, either, replica, scope, short_leases
from tests.tools.conftest import deerflow, host_of, is_open, serve, team

__all__ = [
    "_quick_housekeeping",
    "deerflow",
    "doomed",
    "either",
    "host_of",
    "is_open",
    "replica",
    "scope",
    "serve",
    "short_leases",
    "team",
]
