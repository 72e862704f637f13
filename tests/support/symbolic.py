"""A stand-in for the model whose tokens are right only if every slot of KV that it read was."""

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.pool import BlockPool
from kvrelay.cache.specs import FULL, CacheSpec, Capacity
from kvrelay.scheduler.events import Sampled
from kvrelay.scheduler.output import MASK_WAS_LATE
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.scheduler.scheduler import SchedulerContext, SchedulerOptions
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.speculation.speculator import Drafter, expected_hits
from kvrelay_kernels.sampled import Logprobs, SamplerOutput

VOCABULARY = 1000


def _label(previous, token):
    return hash((previous, token))


def _next_token(label, choice):
    return hash((label, choice)) % VOCABULARY


def true_answer(prompt, choice, length):
    label, answer = 0, []
    for token in prompt:
        label = _label(label, token)
    while len(answer) < length:
        answer.append(_next_token(label, choice))
        label = _label(label, answer[-1])
    return answer


def groups_of(*windows):
    """Zero stands for full attention."""
    return tuple(map(CacheSpec, windows))


class SymbolicRunner:
    """A slot of KV holds its token, its group, and a label of the whole history.

    Each block of a recurrent state holds that label and its own index. Like the real runner, it
    knows block tables only from the updates that steps carry.
    """

    def __init__(self, capacity):
        self.block_size, self.groups = capacity.block_size, capacity.groups
        self.state_blocks = capacity.state_blocks
        self.blocks, self._tables, self._launched = {}, {}, None

    def read(self, table, position):
        return self.blocks[table[position // self.block_size]][position % self.block_size]

    def write(self, table, position, content):
        block = self.blocks.setdefault(table[position // self.block_size], {})
        block[position % self.block_size] = content

    def read_state(self, blocks):
        """Its label, or None if the blocks are not those of one state."""
        found = [self.blocks.get(block, {}).get(0) for block in blocks]
        label = found[0] and found[0][1]
        return label if found == [("state", label, i) for i in range(self.state_blocks)] else None

    def write_state(self, blocks, label):
        for index, block in enumerate(blocks):
            self.blocks[block] = {0: ("state", label, index)}

    def run(self, output, following=None):
        sampled = self._launched or self._compute(output, ())
        for index, choice in enumerate(output.decodes.choices):
            if choice.masks is None:
                sampled.tokens[index] = MASK_WAS_LATE
        self._launched = following and self._compute(following, sampled.tokens)
        return sampled

    def _compute(self, output, earlier):
        for source, target in output.changes.copies:
            self.blocks[target] = dict(self.blocks[source])
        for slot, group, first, blocks in output.changes.table_updates:
            self._tables.setdefault((slot, group), {}).update(enumerate(blocks, first))
        assert len(set(output.slots)) == len(output.slots), "two sequences share a slot"
        sampled, (choices, _, positions, tokens) = SamplerOutput([], {}), output.decodes
        cells = iter(output.cells or [None] * len(output.slots))
        for choice, slot, position, token in zip(
            choices, output.slots, positions, tokens, strict=False
        ):
            token = earlier[~token] if token < 0 else token
            [label] = self._labels(slot, position, [token], next(cells))
            sampled.tokens.append(_next_token(label, choice.index))
        for chunk, slot in zip(output.chunks, output.slots[len(choices) :], strict=True):
            labels = self._labels(slot, chunk.start, chunk.tokens, next(cells))
            for position in chunk.scored:
                rank = _next_token(labels[position - 1 - chunk.start], 0)
                sampled.logprobs[len(sampled.tokens)] = Logprobs(0, rank=rank)
                sampled.tokens.append(chunk.request.prompt[position])
            for each in chunk.samples:
                sampled.tokens.append(
                    _next_token(labels[len(each.draft) - chunk.drafts - 1], each.choice)
                )
        return sampled

    def _labels(self, slot, start, tokens, cells):
        """Checks all that each group may read, and then writes the tokens' KV."""
        latest = set()
        for group, spec in enumerate(self.groups):
            label, first = 0, spec.first_needed(start)
            for position in range(first, start):
                token, stored, owner = self.read(self._tables[slot, group], position)
                label = stored if position == first > 0 else _label(label, token)
                assert (stored, owner) == (label, group), f"position {position} holds other KV"
            latest.add(label)
        if cells:
            latest.add(self.read_state(self._cell(slot, cells.source)) if start else 0)
            assert None not in latest, "the state is not whole"
        assert len(latest) == 1, "the groups are of different histories"
        [label], labels = latest, []
        for position, token in enumerate(tokens, start):
            labels.append(label := _label(label, token))
            for group in range(len(self.groups)):
                self.write(self._tables[slot, group], position, (token, label, group))
            if cells and position + 1 in cells.targets:
                self.write_state(self._cell(slot, cells.targets[position + 1]), label)
        return labels

    def _cell(self, slot, cell):
        table, first = self._tables[slot, len(self.groups)], cell * self.state_blocks
        return [table[first + index] for index in range(self.state_blocks)]


class ShreddingPool(BlockPool):
    """Spoils each block as it becomes empty, as its next owner might at any moment."""

    def __init__(self, total, runner):
        super().__init__(total)
        self.runner = runner

    def release(self, blocks):
        super().release(blocks)
        for block in blocks:
            if not self._holders[block] and block not in self._keys:
                self._shred(block)

    def allocate(self):
        return self._shred(super().allocate())

    def _shred(self, block):
        self.runner.blocks[block] = dict.fromkeys(range(self.runner.block_size), (0, None, None))
        return block


def context_for(capacity, runner=None, **options):
    pool = runner and ShreddingPool(capacity.blocks, runner)
    return SchedulerContext(CacheManager(capacity, pool), SchedulerOptions(**options))


class Oracle(Drafter):
    """A drafter that knows the true answers, and gets each token right with some chance."""

    def __init__(self, rng, chance, seconds=0):
        self.rng, self.chance, self.seconds = rng, chance, seconds

    def estimate(self, stream, streams):
        return expected_hits(stream), self.seconds

    def draft(self, wanted):
        drafts = {}
        for stream, count in wanted.items():
            known = len(stream.generated)
            true = true_answer(stream.request.prompt, stream.index, known + count)[known:]
            drafts[stream] = [token ^ (self.rng.random() > self.chance) for token in true]
        return drafts


def speculate(speculator, seconds=0):
    if speculator and (wanted := speculator.wanted()):
        speculator.offer(speculator.draft(wanted), seconds)


def spans_of(output):
    """Each sequence in a step: its request, its choice or None, its first position, its length."""
    choices, _, positions, _ = output.decodes
    spans = [(c.request, c.index, at, 1) for c, at in zip(choices, positions, strict=True)]
    return spans + [(c.request, c.choice, c.start, len(c.tokens)) for c in output.chunks]


def not_finite(sampled):
    return SamplerOutput([-1] * len(sampled.tokens), {})


def run_without_a_model(scheduler, request):
    """Every sample is token 1. Returns the most blocks that were held."""
    scheduler.submit(request)
    most_held = 0
    while output := scheduler.schedule():
        most_held = max(most_held, scheduler.pool.held)
        count = len(output.decodes.choices) + sum(len(chunk.samples) for chunk in output.chunks)
        scheduler.update(output, SamplerOutput([1] * count, {}))
    return most_held


class SymbolicEngine:
    """Decode's scheduler, whose every token is checked."""

    def __init__(
        self,
        blocks=1000,
        sequences=16,
        chunk_tokens=8,
        groups=(FULL,),
        state_blocks=0,
        block_size=4,
        **options,
    ):
        capacity = Capacity(
            blocks, block_size, 10**6, sequences, chunk_tokens, groups, state_blocks
        )
        self.speculator = None
        self.runner = SymbolicRunner(capacity)
        self.scheduler = DecodeScheduler(context_for(capacity, self.runner, **options))
        self.answers = {}

    def submit(self, prompt, tokens=1, **fields):
        fields = {"arrival": len(self.answers), "cache_root": b"root"} | fields
        self.answers[request := EngineRequest(list(prompt), SamplingParams(tokens), **fields)] = []
        self.scheduler.submit(request)
        return request

    def step(self):
        """Returns how many tokens each request had in it."""
        speculate(self.speculator)
        if output := self.scheduler.schedule():
            sampled = self.runner.run(output)
            if self.speculator:
                self.speculator.learn(output, sampled)
            self.scheduler.update(output, sampled)
        while self.scheduler.events:
            event = self.scheduler.events.pop(0)
            for choice, _, token, *_ in event if isinstance(event, Sampled) else ():
                (answer := self.answers[choice.request]).append(token)
                assert answer == true_answer(choice.request.prompt, 0, len(answer))
        return {request: count for request, _, _, count in spans_of(output)} if output else {}

    def finish(self):
        """Returns how many prompt tokens that computed."""
        before = self.scheduler.context.prompt_tokens_computed
        while self.step():
            pass
        assert not self.scheduler.states
        assert self.scheduler.pool.held == 0
        self.scheduler.pool.check()
        return self.scheduler.context.prompt_tokens_computed - before

    def cost_of(self, prompt, tokens=1, **fields):
        self.submit(prompt, tokens, **fields)
        return self.finish()
