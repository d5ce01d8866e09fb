"""Does one check, in the host's process or as a process of its own."""

import json
import resource
import signal
import sys
from functools import lru_cache

from cosmo_deerflow.errors import one_line
from cosmo_deerflow.model.results import Data, Misfit
from cosmo_deerflow.schemas import MayTakeLong, Task, reading
from cosmo_deerflow.schemas.checker import BadSchema, Checker

SMALL_SCHEMA, SMALL_TEXT = 16_384, 32_768
MAX_MEMORY = 4 << 30
_checker = lru_cache(64)(Checker)


def do(task: Task, schema: str, text: str, *, briefly: bool) -> Data | Misfit:
    """With `briefly`, it raises MayTakeLong before any step that could be slow."""
    if briefly and (len(schema) > SMALL_SCHEMA or len(text) > SMALL_TEXT):
        raise MayTakeLong
    try:
        checker = _checker(schema, briefly, formats=task != "read_last")
        if task == "check":
            checker.require_meaning()
            return Data(None)
    except BadSchema as error:
        return Misfit(one_line(str(error), 400))
    reads = {"read": reading.read, "read_last": reading.read_last, "read_arguments": reading.read_arguments}
    return reads[task](checker, text)


def _main() -> None:
    task, schema, text, limit_s = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal ends the process, and needs no GIL
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY and sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    verdict = do(task, schema, text, briefly=False)
    told = [verdict.problem, None, None] if isinstance(verdict, Misfit) else [None, verdict.value, verdict.exact]
    json.dump(told, sys.stdout)


if __name__ == "__main__":
    _main()
