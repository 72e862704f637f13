"""Prompts with media in the scheduler, and their keys, with no model."""

import random

import pytest

from kvrelay.cache.keys import Chain, landmark_of, landmarks, packed
from kvrelay.cache.specs import Capacity
from kvrelay.scheduler.media import Medium, PlacedTile
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_prefill.scheduler import PrefillScheduler
from kvrelay_prefill.turns import Turns
from tests.support.symbolic import SymbolicEngine, context_for, groups_of


def medium(key, *tiles, bidirectional=False):
    return Medium(key, [PlacedTile(start, 1, size) for start, size in tiles], bidirectional)


def rows_of(given):
    """Embeddings that say which token of which medium they are."""
    return [(given.key, at) for tile in given.tiles for at in range(tile.start, tile.end)]


def test_keys_cover_a_medium_from_its_first_token_on():
    tokens = [7] * 400
    plain, one, other, moved = (
        Chain(b"root", 4, media).extend(tokens)
        for media in ([], [(11, b"one")], [(11, b"other")], [(10, b"one")])
    )
    assert plain[:2] == one[:2] == other[:2] == moved[:2]
    assert len({*plain[2:], *one[2:], *other[2:], *moved[2:]}) == 4 * 98


@pytest.mark.parametrize("seed", range(20))
def test_routing_finds_the_same_landmarks_as_a_worker(seed):
    rng = random.Random(seed)
    tokens, size = rng.choices(range(9), k=900), rng.choice([1, 4, 7])
    media = [(at, rng.randbytes(32)) for at in sorted(rng.sample(range(900), 12))]
    keys = Chain(b"root", size, media).extend(tokens)
    expected = [
        (size * n, mark) for n, key in enumerate(keys, 1) if (mark := landmark_of(key)) is not None
    ]
    assert list(landmarks(b"root", size, packed(tokens), media)) == expected


def test_the_text_before_an_image_is_computed_while_it_is_encoded_and_others_go_on():
    engine, picture = SymbolicEngine(chunk_tokens=64), medium(b"a", (10, 6))
    seeing = engine.submit([1] * 20, 2, media=[picture])
    assert engine.scheduler.media_needed(seeing) == [0]
    assert engine.step() == {seeing: 10}
    plain = engine.submit([2] * 30)
    assert [engine.step(), engine.step()] == [{plain: 30}, {}]
    engine.scheduler.receive_media(seeing, 0, rows_of(picture))
    assert engine.finish() == 10
    assert engine.scheduler.media_needed(engine.submit([1] * 20, media=[picture])) == []


@pytest.mark.parametrize("limit", [{"sequences": 4}, {"blocks": 20}], ids=str)
def test_requests_that_wait_for_images_leave_room_for_text(limit):
    engine = SymbolicEngine(**limit)
    media = [medium(bytes([n]), (1, 14)) for n in range(6)]
    seeing = [engine.submit([1] * 16, media=[each]) for each in media]
    plain = engine.submit([2] * 16)
    while engine.step():
        pass
    assert (len(engine.answers[plain]), len(engine.scheduler.running)) == (1, 2)
    for request, each in zip(seeing, media, strict=True):
        engine.scheduler.receive_media(request, 0, rows_of(each))
    engine.finish()


def test_so_do_those_that_wait_for_their_turn_on_prefill():
    scheduler = PrefillScheduler(context_for(Capacity(1000, 4, 10**6, 4, 64)))
    turns, sampling = Turns(scheduler), SamplingParams(2)
    seeing = [
        EngineRequest([1] * 16, sampling, arrival=n, media=[medium(bytes([n]), (1, 14))])
        for n in range(4)
    ]
    for request in (*seeing, plain := EngineRequest([2] * 16, sampling, arrival=9)):
        turns.add(request)
    assert set(turns.call()) == {plain, *seeing[:2]}
    for request in seeing[:2]:
        turns.remove(request)
        scheduler.submit(request)
    assert turns.call() == []
    scheduler.receive_media(seeing[0], 0, rows_of(seeing[0].media[0]))
    assert turns.call() == [seeing[2]]


def small_or_large(number):
    """The second is above half of the pool, so it can wait for its image only if no other does."""
    return [1] * (100 if number == 1 else 16), [medium(bytes([number]), (1, 14))]


def test_endless_small_prompts_with_images_do_not_starve_a_large_one():
    engine, asked = SymbolicEngine(blocks=40), []
    for number in range(12):
        prompt, media = small_or_large(number)
        asked.append(engine.submit(prompt, media=media))
        if number > 1 and not engine.scheduler.is_waiting(asked[1]):
            return
        for earlier in asked[:-1] if number > 1 else ():
            if not engine.scheduler.is_waiting(earlier):
                engine.scheduler.receive_media(earlier, 0, rows_of(earlier.media[0]))
        while engine.step():
            pass
    pytest.fail("it is still waiting")


def test_nor_do_they_keep_it_from_its_turn_on_prefill():
    turns = Turns(PrefillScheduler(context_for(Capacity(40, 4, 10**6, 8, 64))))
    asked, called = [], []
    for number in range(12):
        prompt, media = small_or_large(number)
        asked.append(EngineRequest(prompt, SamplingParams(2), arrival=number, media=media))
        turns.add(asked[-1])
        called += turns.call()
        for earlier in {*called} - {asked[-1]} if number > 1 else ():
            turns.remove(earlier)
    assert asked[1] in called


def test_a_prompt_does_not_wait_to_share_kv_with_one_whose_image_is_being_encoded():
    engine, opening = SymbolicEngine(), [1] * 40
    engine.submit([*opening, *[2] * 8], 2, media=[medium(b"a", (41, 5))], computes_from=48)
    assert not engine.scheduler.is_waiting(engine.submit([*opening, 3], 2, computes_from=41))


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_media_finishes_and_no_step_ends_inside_a_bidirectional_tile(seed):
    rng = random.Random(seed)
    both_ways, groups = rng.random() < 0.7, groups_of(0, *rng.choice([(), (5,), (3, 14)]))
    options = {
        "mixed": rng.choice(["shared", "skip", "2"]),
        "most_per_prompt": rng.choice([None, 3]),
    }
    engine = SymbolicEngine(
        rng.choice([26, 60]) * len(groups), chunk_tokens=12, groups=groups, **options
    )
    scheduler, run, pending = engine.scheduler, engine.runner.run, []

    def checked(output):
        assert sum(len(chunk.tokens) for chunk in output.chunks if chunk.choice is None) <= 12
        for chunk in output.chunks:
            end, media = chunk.start + len(chunk.tokens), chunk.request.media
            given = [row for _, rows in chunk.tiles for row in rows if chunk.start <= row[1] < end]
            assert given == [
                row for each in media for row in rows_of(each) if chunk.start <= row[1] < end
            ]
            assert not (both_ways and any(t.start < end < t.end for m in media for t in m.tiles))
        return run(output)

    engine.runner.run = checked
    for _ in range(6):
        media, at = [], rng.randrange(9)
        for _ in range(rng.randrange(3)):
            tiles = [
                ((at := at + size + rng.randrange(2)) - size, size)
                for size in rng.choices([1, 5, 12], k=rng.randint(1, 2))
            ]
            media.append(
                medium(
                    bytes([rng.randrange(2), *(n for t in tiles for n in t)]),
                    *tiles,
                    bidirectional=both_ways,
                )
            )
        request = engine.submit([1] * (at + rng.randint(1, 6)), rng.randint(1, 9), media=media)
        pending += [(request, index, rows_of(each)) for index, each in enumerate(media)]
    rng.shuffle(pending)
    while pending:
        scheduler.receive_media(*pending.pop())
        for _ in range(rng.randrange(4)):
            engine.step()
    engine.finish()
