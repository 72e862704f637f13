import asyncio
import gc

from kvrelay.runtime.tasks import to_its_end


async def test_cancelled_work_runs_to_its_end_and_its_error_is_not_logged(caplog):
    began, may_end, ended = asyncio.Event(), asyncio.Event(), []

    async def work():
        began.set()
        await may_end.wait()
        ended.append(True)
        raise ValueError("a bad block")

    waiting = asyncio.create_task(to_its_end(work()))
    await began.wait()
    for _ in range(2):
        waiting.cancel()
        await asyncio.sleep(0)
    assert not waiting.done()
    may_end.set()
    await asyncio.wait([waiting])
    assert (waiting.cancelled(), ended) == (True, [True])
    del waiting
    gc.collect()
    assert not caplog.records
