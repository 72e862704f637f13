"""Turns a choice's history into its next draw.

Nothing is carried from one token to the next, so any worker can take over at any position.
"""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence

from kvrelay.engine.job import Finish, Job, Sampling
from kvrelay.engine.plan import Turn
from kvrelay_kernels.draw import Draw


def uniform(seed: int, choice: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<3Q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def next_draw(job: Job, turn: Turn, row: int) -> Draw:
    sampling, (choice, generated, allowed) = job.sampling, turn
    shifts = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(generated).items():
            penalty = sampling.frequency_penalty * count + sampling.presence_penalty
            shifts[token] = shifts.get(token, 0.0) - penalty
    if len(generated) < sampling.min_tokens:
        shifts |= dict.fromkeys(sampling.stop_tokens, -math.inf)
    for length, endings in sampling.banned_after.items():
        if length <= len(generated):
            banned = endings.get(tuple(generated[len(generated) - length :]), ())
            shifts |= dict.fromkeys(banned, -math.inf)
    return Draw(
        row,
        temperature=sampling.temperature,
        uniform=uniform(sampling.seed, choice, len(job.prompt) + len(generated)),
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        penalized=[*job.prompt, *generated] if sampling.repetition_penalty != 1 else (),
        shifts=shifts,
        top_logprobs=sampling.top_logprobs,
        allowed=allowed or sampling.allowed,
        given=sampling.given[choice][len(generated)] if sampling.given else None,
    )


def scoring_draw(job: Job, position: int, row: int) -> Draw:
    return Draw(row, given=job.prompt[position], top_logprobs=job.sampling.top_prompt_logprobs)


def finish_of(sampling: Sampling, choice: int, generated: Sequence[int]) -> Finish | None:
    if generated[-1] in sampling.stop_tokens:
        return Finish.STOP_TOKEN
    return Finish.LENGTH if len(generated) >= sampling.most_tokens(choice) else None
