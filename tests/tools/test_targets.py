import asyncio

import pytest

from cosmo_deerflow.settings.tools import ToolSettings
from cosmo_deerflow.tools import targets


class Link:
    def __init__(self, nc):
        self.nc = nc

    async def connect(self):
        return self.nc


async def test_calls_at_once_share_one_search_and_one_that_leaves_ends_no_other(team):
    target = targets.AgentTarget(Link(team.nc), ToolSettings(agent=f"legal.{team.name}.default"))
    leaving, *staying = (asyncio.create_task(target.finder.find()) for _ in range(100))
    await asyncio.sleep(0)
    leaving.cancel()
    found = await asyncio.gather(*staying)
    assert {agent.address for agent in found} == {f"legal.{team.name}.default"} and len(set(found)) == 1
    with pytest.raises(asyncio.CancelledError):
        await leaving
    assert await target.finder.agent() is not found[0]
