"""Many clients that stream at once. They parse little, to leave the cores to the server."""

import asyncio
import json
import random

import aiohttp
import uvloop

NUM_STREAMS, NUM_IN, NUM_OUT = 256, 128, 128
NUM_REQUESTS = 3 * NUM_STREAMS


def random_prompt() -> list[int]:
    return random.choices(range(300, 40_000), k=NUM_IN)


def stream_all(url: str, **settings: object) -> int:
    """Sends every request, and returns the number of tokens in the answers."""

    async def ask(session: aiohttp.ClientSession) -> int:
        body = {"prompt": random_prompt(), "max_tokens": NUM_OUT, "ignore_eos": True, **settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(url + "/v1/completions", json=body) as response:
            last = (await response.read()).rsplit(b"data: ", 2)[-2]
        return int(json.loads(last)["usage"]["completion_tokens"])

    async def ask_all() -> int:
        connector = aiohttp.TCPConnector(limit=NUM_STREAMS)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            return sum(await asyncio.gather(*(ask(session) for _ in range(NUM_REQUESTS))))

    return uvloop.run(ask_all())
