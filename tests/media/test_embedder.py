"""How tenants share a worker's decoding processes."""

import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

from kvrelay.media.decoder import MediaDecoder
from kvrelay.runtime.tasks import until
from kvrelay.scheduler.media import Medium
from kvrelay.vision.embedder import Embedder


async def test_one_tenants_slow_files_hold_up_no_others_even_once_their_callers_left(monkeypatch):
    begun, gate = [], threading.Event()

    def cut(_, file):
        begun.append(file)
        assert file != b"slow" or gate.wait(60)
        return []

    monkeypatch.setattr(MediaDecoder, "cut", cut)
    tower = SimpleNamespace(spec=SimpleNamespace(width=1))
    loader = SimpleNamespace(checkpoint=SimpleNamespace(folder=Path()), tower=tower, load=id)
    embedder, medium = Embedder(loader, None, None), Medium(b"key", [], False)

    def flood():
        return [asyncio.create_task(embedder.embed(medium, b"slow", "flood")) for _ in range(20)]

    left = flood()
    await until(lambda: len(begun) == 2)
    for task in left:
        task.cancel()
    staying = flood()
    await embedder.embed(medium, b"quick", "other")
    assert begun == [b"slow", b"slow", b"quick"]
    gate.set()
    await asyncio.gather(*staying)
