"""Sampling on the device, with one program for each sample and no sort."""

import numpy as np
import torch
import triton.language as tl
from triton import next_power_of_2

from kvrelay_kernels import sampling
from kvrelay_kernels.cuda.language import Block, Pointer, kernel
from kvrelay_kernels.cuda.launch import launch
from kvrelay_kernels.memory import upload

# Where each field is in a record of PARAMS, in 32-bit words.
_WORDS = [tl.constexpr(field[1] // 4) for field in (sampling.PARAMS.fields or {}).values()]
ROW, COUNTS_ROW, GIVEN, TOP_LOGPROBS, TOP_K, UNIFORM, FREQUENCY, PRESENCE = _WORDS[:8]
TEMPERATURE, TOP_P, MIN_P, REPETITION, PROCESSED, CONSTRAINTS_AT = _WORDS[8:]
PARAMS_WORDS = tl.constexpr(sampling.PARAMS.itemsize // 4)
IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
MOST_LANES, SHORTLIST_LANES, GROUPS = 8192, 1024, 256


def queue(logits: torch.Tensor, flat: sampling.FlatSampling, counts: torch.Tensor) -> torch.Tensor:
    """Returns the results, which are written once the device has come that far."""
    count, vocabulary, device = len(flat.params), logits.shape[1], logits.device
    scores = torch.empty((count, vocabulary), dtype=torch.float32, device=device)
    tokens = torch.empty_like(scores, dtype=torch.int32)
    results = torch.empty((count, flat.result_words), dtype=torch.int32, device=device)
    lanes = min(next_power_of_2(vocabulary), MOST_LANES)
    if count:
        words = np.concatenate([flat.params.ravel(), np.frombuffer(flat.constraints, np.int32)])
        launch(
            *(_sample, (count,), logits, counts, upload(words, device), scores, tokens),
            *(results, flat.result_words),
            VOCABULARY=vocabulary,
            LANES=lanes,
            FEW_LANES=min(lanes, SHORTLIST_LANES),
            GROUPS=min(lanes, GROUPS),
            num_warps=16,
        )
    return results


@kernel
def _field(word: Pointer, DTYPE: tl.constexpr = tl.float32) -> Block:
    return tl.load(word.to(tl.pointer_type(DTYPE)))


@kernel
def _ordered(x: Block) -> Block:
    """Maps floats to unsigned integers that sort in the same order."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)


@kernel
def _best_after(
    row: Pointer, bar: Block, bar_token: Block, VOCABULARY: tl.constexpr, LANES: tl.constexpr
) -> tuple[Block, Block]:
    """The best score and token that rank below the bar. Among equals, the lower id ranks higher."""
    best, token = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCABULARY, LANES):
        at = start + tl.arange(0, LANES)
        x = tl.load(row + at, at < VOCABULARY, float("-inf"))
        better = (x > best) & ((x < bar) | ((x == bar) & (at > bar_token)))
        best, token = tl.where(better, x, best), tl.where(better, at, token)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, token, VOCABULARY))


@kernel
def _highest_threshold(
    row: Pointer, length: Block, wanted: Block, COUNT: tl.constexpr, LANES: tl.constexpr
) -> Block:
    """The highest `_ordered` threshold that keeps the wanted count or mass. A pass finds 4 bits."""
    threshold, digits = tl.full((), 0, tl.uint32), tl.arange(0, 16).to(tl.uint32)
    for settled in range(0, 32, 4):
        thresholds = threshold | digits << tl.full((), 28 - settled, tl.uint32)
        kept = tl.zeros((16, LANES), tl.float32)
        for start in range(0, length, LANES):
            at = start + tl.arange(0, LANES)[None, :]
            x = tl.load(row + at, at < length, 0.0)
            above = (at < length) & (_ordered(x) >= thresholds[:, None])
            kept += tl.where(above, 1.0 if COUNT else x, 0.0)
        threshold = tl.max(tl.where(tl.sum(kept, 1) >= wanted, thresholds, threshold))
    return threshold


@kernel
def _penalized(x: Block, count: Block, bias: Block, params: Pointer) -> Block:
    """Logits after the penalties and biases. Their sum is taken in float64, and rounded once."""
    repetition, generated = _field(params + REPETITION), count & IN_PROMPT - 1
    x = tl.where(count == 0, x, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition))
    penalty = _field(params + FREQUENCY, tl.float64) * generated.to(tl.float64)
    penalty += _field(params + PRESENCE, tl.float64)
    return x + (bias - tl.where(generated > 0, penalty, 0.0)).to(tl.float32)


@kernel
def _adjust(
    logits: Pointer,
    scores: Pointer,
    token_counts: Pointer,
    constraints: Pointer,
    params: Pointer,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Applies the penalties, the biases and the mask to scores, which start as a copy of raw."""
    lane, counts_row = tl.arange(0, LANES), tl.load(params + COUNTS_ROW).to(tl.int64)
    token_counts += counts_row * VOCABULARY
    if counts_row >= 0:
        for start in range(0, VOCABULARY, LANES):
            at = start + lane
            count = tl.load(token_counts + at, at < VOCABULARY, 0)
            x = _penalized(tl.load(logits + at, count > 0), count, 0.0, params)
            tl.store(scores + at, x, count > 0)
    tl.debug_barrier()
    bias_count, biases = tl.load(constraints), constraints + 2
    for start in range(0, bias_count, LANES):
        entry = biases + 4 * tl.minimum(start + lane, bias_count - 1)
        token = tl.load(entry)
        count = tl.load(token_counts + token, counts_row >= 0, 0) + tl.load(entry + 1)
        x = _penalized(tl.load(logits + token), count, _field(entry + 2, tl.float64), params)
        tl.store(scores + token, x, start + lane < bias_count)
    tl.debug_barrier()
    if tl.load(constraints + 1) != 0:
        for start in range(0, VOCABULARY, LANES):
            at = start + lane
            bit = tl.load(biases + 4 * bias_count + at // 32, at < VOCABULARY, -1) >> at % 32 & 1
            tl.store(scores + at, float("-inf"), bit == 0)
    tl.debug_barrier()


@kernel
def _weight(x: Block, top: Block, params: Pointer) -> Block:
    weight = tl.exp(tl.div_rn(x - top, _field(params + TEMPERATURE)))
    return tl.where(weight >= _field(params + MIN_P), weight, 0.0)


@kernel
def _shortlist(
    scores: Pointer,
    tokens: Pointer,
    top: Block,
    params: Pointer,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[Block, Block]:
    """Moves the candidates to the front. Returns their count, and the other tokens' weight."""
    lane, top_k = tl.arange(0, LANES), _field(params + TOP_K, tl.int64)
    least = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) & (top_k <= GROUPS):  # The least of GROUPS maxima bounds the k-th best.
        best = tl.full((LANES,), float("-inf"), tl.float32)
        for start in range(0, VOCABULARY, LANES):
            x = tl.load(scores + start + lane, start + lane < VOCABULARY, float("-inf"))
            best = tl.maximum(best, x)
        least = tl.min(tl.max(tl.reshape(best, (GROUPS, LANES // GROUPS)), 1))
    # Tokens below this weight cannot be within top-p. With top-k, no such bound is known yet.
    lightest = tl.where(top_k > 0, 0.0, (1 - _field(params + TOP_P)) / (2 * VOCABULARY))
    rest = tl.zeros((LANES,), tl.float32)
    for start in range(0, tl.where(lightest > 0, VOCABULARY, 0), LANES):
        x = tl.load(scores + start + lane, start + lane < VOCABULARY, float("-inf"))
        weight = _weight(x, top, params)
        rest += tl.where(weight > lightest, 0.0, weight)
    others, length = tl.sum(rest), 0
    half = tl.arange(0, (LANES + 1) // 2)  # More would not fit in the registers.
    for start in range(0, VOCABULARY, half.shape[0]):
        x = tl.load(scores + start + half, start + half < VOCABULARY, float("-inf"))
        kept = tl.where(x >= least, _weight(x, top, params), 0.0) > lightest
        place = length + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(scores + place, x, kept)
        tl.store(tokens + place, start + half, kept)
        length = tl.max(place) + 1
    tl.debug_barrier()
    return length, others


@kernel
def _pick_random(
    scores: Pointer, length: Block, rest: Block, top: Block, params: Pointer, LANES: tl.constexpr
) -> tuple[Block, Block, Block]:
    """Applies top-k and top-p to the candidates.

    Returns the index of a random one, how many it was drawn from, and their weight.
    """
    lane = tl.arange(0, LANES)
    top_k, top_p = _field(params + TOP_K, tl.int64), _field(params + TOP_P)
    threshold = tl.full((), 0, tl.uint32)
    if (top_k > 0) & (top_k < length):
        threshold = _highest_threshold(scores, length, top_k.to(tl.float32), True, LANES)
    mass = tl.zeros((LANES,), tl.float32)
    for start in range(0, length, LANES):
        x = tl.load(scores + start + lane, start + lane < length, float("-inf"))
        weight = tl.where(_ordered(x) >= threshold, _weight(x, top, params), 0.0)
        tl.debug_barrier()
        tl.store(scores + start + lane, weight, start + lane < length)
        mass += weight
    tl.debug_barrier()

    threshold = tl.full((), 0, tl.uint32)
    if top_p < 1:
        wanted = tl.maximum(top_p * (tl.sum(mass) + rest), 1.0)  # The best token weighs 1.
        threshold = _highest_threshold(scores, length, wanted, False, LANES)
        mass = tl.zeros((LANES,), tl.float32)
        for start in range(0, length, LANES):
            weight = tl.load(scores + start + lane, start + lane < length, 0.0)
            mass += tl.where(_ordered(weight) >= threshold, weight, 0.0)
    point = (_field(params + UNIFORM, tl.float64) * 2**31).to(tl.int32)
    remaining = (point.to(tl.float64) + 0.5) / 2**31 * tl.sum(mass)
    picked, count = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for start in range(0, length, LANES):
        weight = tl.load(scores + start + lane, start + lane < length, 0.0)
        kept = tl.where(_ordered(weight) >= threshold, weight, 0.0).to(tl.float64)
        reached = (kept > 0) & (tl.cumsum(kept, 0) - kept <= remaining)
        picked = tl.where(reached, start + lane, picked)
        remaining -= tl.sum(kept)
        count += (kept > 0).to(tl.int32)
    return tl.max(picked), tl.sum(count), tl.sum(mass)


@kernel
def _sample(
    logits: Pointer,
    token_counts: Pointer,
    all_params: Pointer,
    scores: Pointer,
    tokens: Pointer,
    results: Pointer,
    width: int,
    VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
    FEW_LANES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Each result is laid out as `struct sample_result` in cpu/csrc/api.h."""
    sample, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    params, result = all_params + sample * PARAMS_WORDS, results + sample * width
    logits += tl.load(params + ROW).to(tl.int64) * VOCABULARY
    scores, tokens = scores + sample * VOCABULARY, tokens + sample * VOCABULARY
    broken, tops = tl.zeros((LANES,), tl.int32), tl.full((LANES,), float("-inf"), tl.float32)
    for start in range(0, VOCABULARY, LANES):
        inside = start + lane < VOCABULARY
        x = tl.load(logits + start + lane, inside, float("-inf"))
        tl.store(scores + start + lane, x, inside)
        broken = tl.where(inside & ~(tl.abs(x) < float("inf")), 1, broken)
        tops = tl.maximum(tops, x)
    if tl.max(broken) > 0:
        tl.store(result, -1)
        return
    tl.debug_barrier()

    given, no_bar = tl.load(params + GIVEN), tl.full((), float("inf"), tl.float32)
    token, no_token = given, tl.full((), -1, tl.int32)
    constraints = all_params + tl.num_programs(0) * PARAMS_WORDS
    constraints += _field(params + CONSTRAINTS_AT, tl.int64) // 4
    # Logprobs are of a softmax over the best `count` of the logits, with this top and total weight.
    top, total = tl.max(tops), tl.zeros((), tl.float32)
    count, temperature = tl.full((), VOCABULARY, tl.int32), tl.full((), 1, tl.float32)
    if given < 0:
        _adjust(logits, scores, token_counts, constraints, params, VOCABULARY, (LANES + 1) // 2)
        best, token = _best_after(scores, no_bar, no_token, VOCABULARY, LANES)
        if tl.abs(best) == float("inf"):
            token = no_token
        elif _field(params + TEMPERATURE) > 0:
            length, rest = _shortlist(scores, tokens, best, params, VOCABULARY, LANES, GROUPS)
            index, kept, weight = _pick_random(scores, length, rest, best, params, FEW_LANES)
            token = tl.load(tokens + index)
            if tl.load(params + PROCESSED) != 0:
                top, total, count, temperature = best, weight, kept, _field(params + TEMPERATURE)
    tl.store(result, token)
    if (token < 0) | (tl.load(params + TOP_LOGPROBS) < 0):
        return

    if total > 0:  # Picking has overwritten the scores, so they are worked out again.
        tl.debug_barrier()
        for start in range(0, VOCABULARY, LANES):
            inside = start + lane < VOCABULARY
            tl.store(scores + start + lane, tl.load(logits + start + lane, inside), inside)
        tl.debug_barrier()
        _adjust(logits, scores, token_counts, constraints, params, VOCABULARY, (LANES + 1) // 2)
        logits = scores
    own = tl.load(logits + token)
    mass, ahead = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCABULARY, LANES):
        x = tl.load(logits + start + lane, start + lane < VOCABULARY, float("-inf"))
        mass += tl.exp(x - top)
        ahead += ((x > own) | ((x == own) & (start + lane < token))).to(tl.int32)
    log_mass = tl.log(tl.where(total > 0, total, tl.sum(mass)))
    tl.store(result + 1, tl.where(given < 0, 0, tl.sum(ahead) + 1))
    tl.store(result + 2, (tl.div_rn(own - top, temperature) - log_mass).to(tl.int32, bitcast=True))
    bar, bar_token = no_bar, no_token
    for place in range(tl.load(params + TOP_LOGPROBS)):
        bar, bar_token = _best_after(logits, bar, bar_token, VOCABULARY, LANES)
        logprob = tl.div_rn(bar - top, temperature) - log_mass
        logprob = tl.where(place < count, logprob, float("-inf"))
        tl.store(result + 3 + 2 * place, bar_token)
        tl.store(result + 4 + 2 * place, logprob.to(tl.int32, bitcast=True))
