"""The `deerflow_gateway` fixture. pytest loads this in every session, so it imports the stand-in only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .gateway import StandInGateway


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "deerflow_gateway(**options): options for the fixture's StandInGateway")


@pytest.fixture
def deerflow_gateway(request: pytest.FixtureRequest) -> "Iterator[StandInGateway]":
    """A stand-in for DeerFlow's Gateway. Set its `script`, and point your code at its `url`."""
    from .gateway import StandInGateway

    marks = reversed(list(request.node.iter_markers("deerflow_gateway")))
    with StandInGateway(**{name: value for mark in marks for name, value in mark.kwargs.items()}) as gateway:
        yield gateway
