"""What the tests of a team ask again and again."""

import asyncio
import secrets


def new_word():
    """A real DeerFlow keeps its memory from one test to the next."""
    return f"w{secrets.token_hex(4)}"


async def eventually(attempt, timeout_s=60):
    """Repeats a coroutine function until it gives something."""
    async with asyncio.timeout(timeout_s):
        while not (found := await attempt()):
            await asyncio.sleep(0.1)
    return found


async def remember(caller, word):
    """Returns once DeerFlow has stored the word."""
    heard = await caller.ask(f"@remember {word}")

    async def is_stored():
        return word in (await caller.ask(f"/continue {heard.conversation} /memory")).answer

    assert heard.answer and await eventually(is_stored)
    return heard


async def detach(caller, prompt):
    return (await caller.ask(f"/detach {prompt}")).answer


async def thread_of(host, heard):
    return (await host.wait_for(rf"thread=(\S+) run=\S+ job={heard.details('run')[0]['job_id']}"))[1]
