"""The `deerflow_gateway` fixture. pytest loads this in every session, so it imports the stand-in only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .gateway import StandInGateway


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "deerflow_gateway(**options): options for the fixture's StandInGateway")


@pytest.fixture
def deerflow_gateway(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[StandInGateway]":
    """A stand-in for DeerFlow's Gateway. Set its `script`, and point your code at its `url`.

    Meanwhile the setting `job_store` names a file of this test's own.
    """
    from .gateway import StandInGateway

    monkeypatch.setenv("COSMO_DEERFLOW_JOB_STORE", f"sqlite:///{tmp_path_factory.mktemp('job-store')}/jobs.db")
    marks = reversed(list(request.node.iter_markers("deerflow_gateway")))
    with StandInGateway(**{name: value for mark in marks for name, value in mark.kwargs.items()}) as gateway:
        yield gateway
