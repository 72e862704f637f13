"""Towers, and the decoder's part in an image, on every backend."""

import asyncio
import itertools

import numpy as np
import pytest
import torch

from kvrelay.runtime.tasks import first_of, until
from kvrelay.scheduler.media import Medium, PlacedTile
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.backends import CUDA, REFERENCE
from tests.support.engines import C_BACKENDS, load_engine, prompt_of, step
from tests.support.pictures import noise

FAMILIES = ["gemma3", "gemma4", "glm5-next", "qwen3-vl"]


def results(folder, backend, threads=1, given=None):
    """A small tile's embeddings after a large one's, and the logits of a prompt that has it.

    If embeddings are `given`, the prompt has those, since tiny models magnify their rounding.
    """
    engine = load_engine(
        folder,
        backend,
        threads=threads,
        max_num_seqs=2,
        chunk_tokens=32,
        kv_tokens=256,
        max_image_tokens=70,
    )
    loader = engine.profile.loader.tower
    form, runner = loader.format, loader.load(engine.runner.kernels)
    for size in [(90, 60), (33, 17)][backend == CUDA :]:
        [tile] = form.cut(noise(*size), form.fit(size[1], size[0], 70)[0])
        embeddings = np.empty((tile.grid.tokens, loader.tower.spec.width), np.float32)
        for piece in runner.pieces(tile, embeddings):
            piece()
    medium = Medium(b"", [PlacedTile(3, *tile.grid)], loader.tower.spec.bidirectional)
    request = EngineRequest(prompt_of(medium.tokens + 6), SamplingParams(2), media=[medium])
    engine.scheduler.submit(request)
    engine.scheduler.receive_media(request, 0, embeddings if given is None else given.numpy())
    while step(engine):
        pass
    return torch.from_numpy(embeddings), engine.runner.logits[0].cpu()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_c_backend_gives_the_same_bits(checkpoint, name):
    first, *others = (results(checkpoint(name), each, 1 + n) for n, each in enumerate(C_BACKENDS))
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize("backend", [REFERENCE, pytest.param(CUDA, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_other_backends_agree(checkpoint, name, backend):
    if backend == CUDA:
        pytest.importorskip("triton")
    folder = checkpoint(name, torch.float32)
    expected = results(folder, C_BACKENDS[0])
    found = results(folder, backend, given=expected[0])
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)


async def test_a_tower_takes_turns_with_steps_by_time_and_stops_when_cancelled(tiny_model):
    engine, turns = load_engine(tiny_model, chunk_tokens=8), []
    engine.scheduler.submit(EngineRequest(prompt_of(4000), SamplingParams(1)))

    def note():
        turns.append(engine.context.cost.steps)

    async def work():
        await engine.between_steps(iter([note] * 1000))
        endless = asyncio.ensure_future(engine.between_steps(itertools.repeat(note)))
        await until(lambda: turns[-1] > turns[999] + 3)
        endless.cancel()
        with pytest.raises(ZeroDivisionError):
            await engine.between_steps(iter([lambda: 1 / 0]))

    await first_of(engine.run(lambda: engine.scheduler, lambda: None), work())
    assert len(set(turns[:1000])) < 100  # Many short pieces share a turn.
