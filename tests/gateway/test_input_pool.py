"""One tenant's large requests neither shut out nor hold up another's."""

import asyncio
import itertools
from functools import partial

import pytest

from kvrelay_gateway.api.input_pool import LARGE_BYTES, PIECES_PER_TURN, Body, InputPool
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.tenants.tenant import Tenant

FLOOD, LIGHT = Tenant("flood", "1"), Tenant("light", "2")


def test_a_tenant_that_fills_the_room_for_bodies_is_the_only_one_refused():
    pool = InputPool(most_bytes=100)
    bodies = [Body(pool, FLOOD) for _ in range(9)]
    for body in bodies:
        body.count(100)
    with pytest.raises(ApiError, match="waiting to be tokenized"):
        Body(pool, FLOOD).count(100)
    with Body(pool, LIGHT) as light:
        light.count(100)
    for body in bodies:
        body.close()
    assert pool.waiting_bytes.total == 0


async def test_a_crowd_of_uploads_gets_few_pieces_in_each_turn_of_the_loop():
    async def upload():
        with Body(pool, FLOOD) as body:
            for _ in range(4):
                await body.add(bytes(100_000))

    pool, sizes = InputPool(), []
    crowd = asyncio.gather(*(upload() for _ in range(100)))
    await asyncio.sleep(0)  # Each has its first piece.
    with Body(pool, LIGHT) as small:
        before = pool.waiting_bytes.total
        await small.add(b"{}")
        assert pool.waiting_bytes.total == before + 2  # It did not wait for a turn.
    while not crowd.done():
        sizes.append(pool.waiting_bytes.total)
        await asyncio.sleep(0)
    assert 0 < max(b - a for a, b in itertools.pairwise(sizes)) <= PIECES_PER_TURN * 100_000


async def test_tenants_take_turns_at_a_thread():
    pool, order = InputPool(), []
    tenants = [FLOOD] * 5 + [LIGHT]
    await asyncio.gather(*(pool.run(partial(order.append, t), 2 * LARGE_BYTES, t) for t in tenants))
    assert order == [FLOOD, LIGHT, *[FLOOD] * 4]
