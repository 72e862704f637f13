import asyncio
from types import SimpleNamespace

import pytest

from kvrelay.runtime.tasks import Outbox, until
from kvrelay_gateway.api import write_pacer


@pytest.mark.parametrize(("writing", "pause"), [(0, 0), (0.004, 0.008), (9, 0.05)])
async def test_tokens_gather_for_a_time_in_proportion_to_the_last_writes(
    monkeypatch, writing, pause
):
    clock, pauses, loop = SimpleNamespace(now=0), [], asyncio.get_running_loop()
    monkeypatch.setattr(write_pacer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    pacer, outbox, call_later = write_pacer.WritePacer(), Outbox(), loop.call_later

    async def write():
        taken = await outbox.take()
        clock.now += writing
        return taken

    async def round_of(*tokens):
        written = asyncio.create_task(write())
        with monkeypatch.context() as patch:
            patch.setattr(loop, "call_later", lambda s, f: (pauses.append(s), call_later(s, f)))
            for token in tokens:
                outbox.put_quietly(token)
                pacer.wake_soon(outbox)
        await until(written.done)
        return written.result()

    assert await round_of(1) == [1]
    assert await round_of(2, 3) == [2, 3]
    assert pauses == [0, pytest.approx(pause)]
