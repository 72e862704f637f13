"""A stand-in for the model whose tokens are right only if every slot of KV that it read was."""

from kvrelay.engine.job import Job, Part, Sampled, Sampling
from kvrelay.engine.scheduler import Capacity, Scheduler
from kvrelay_kernels.draw import Pick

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


class SymbolicRunner:
    """A slot holds its token and a label of the whole history, which each read verifies."""

    def __init__(self, block_size):
        self.block_size = block_size
        self.blocks = {}
        self._launched = None

    def read(self, table, position):
        return self.blocks[table[position // self.block_size]][position % self.block_size]

    def write(self, table, position, content):
        block = self.blocks.setdefault(table[position // self.block_size], {})
        block[position % self.block_size] = content

    def run(self, plan, following=None):
        picks = self._compute(plan) if self._launched is None else self._launched
        self._launched = None
        if following:
            drawn = {
                (c.job, c.choice): [p[-1].token] for c, p in zip(plan.chunks, picks, strict=True)
            }
            chunks = [
                c._replace(tokens=drawn.get((c.job, c.choice), c.tokens)) for c in following.chunks
            ]
            self._launched = self._compute(following._replace(chunks=chunks))
        return picks

    def _compute(self, plan):
        for source, target in plan.copies:
            self.blocks[target] = dict(self.blocks[source])
        return [self._run_chunk(chunk) for chunk in plan.chunks]

    def _run_chunk(self, chunk):
        label = 0
        for position in range(chunk.start):
            token, stored = self.read(chunk.blocks, position)
            label = _label(label, token)
            assert stored == label, f"position {position} holds another sequence's KV"
        scores, labels = [], []
        for position, token in enumerate(chunk.tokens, chunk.start):
            label = _label(label, token)
            self.write(chunk.blocks, position, (token, label))
            labels.append(label)
            if position + 1 in chunk.scored:
                scores.append(Pick(chunk.job.prompt[position + 1], rank=_next_token(label, 0)))
        labels = labels[-len(chunk.draws) :] if chunk.drafts else [label] * len(chunk.draws)
        draws = zip(labels, chunk.draws, strict=True)
        return scores + [Pick(_next_token(label, turn.choice)) for label, turn in draws]


class Oracle:
    """A drafter that knows the true answers, and gets each token right with some chance."""

    def __init__(self, rng, chance, seconds=0):
        self.rng, self.chance, self.seconds = rng, chance, seconds

    def prospect(self, job, stream, streams):
        return stream.hits_or_hope, self.seconds

    def draft(self, wanted):
        drafts = {}
        for stream, (job, count) in wanted.items():
            known = len(stream.choice.generated)
            true = true_answer(job.prompt, stream.index, known + count)[known:]
            drafts[stream] = [token ^ (self.rng.random() > self.chance) for token in true]
        return drafts


def speculate(speculator, seconds=0):
    if speculator and (wanted := speculator.wanted()):
        speculator.offer(wanted, speculator.drafter.draft(wanted), seconds)


class SymbolicEngine:
    """A scheduler with blocks of 4, whose every token is checked."""

    def __init__(self, policy=None, blocks=1000, sequences=16, chunk_tokens=8):
        capacity = Capacity(blocks, 4, 4 * blocks, sequences, chunk_tokens)
        self.scheduler, self.runner = Scheduler(capacity, policy), SymbolicRunner(4)
        self.answers = {}

    def submit(self, prompt, tokens=1, **fields):
        fields = {"arrival": len(self.answers), "cache_root": b"root"} | fields
        self.answers[job := Job(Part.WHOLE, list(prompt), Sampling(tokens), **fields)] = []
        self.scheduler.submit(job)
        return job

    def step(self):
        """Returns how many tokens each job had in it."""
        if plan := self.scheduler.plan():
            self.scheduler.record(plan, self.runner.run(plan))
        while self.scheduler.notes:
            if isinstance(note := self.scheduler.notes.pop(0), Sampled):
                (answer := self.answers[note.job]).append(note.pick.token)
                assert answer == true_answer(note.job.prompt, 0, len(answer))
        return {chunk.job: len(chunk.tokens) for chunk in plan.chunks} if plan else {}

    def finish(self):
        """Returns how many prompt tokens that computed."""
        before = self.scheduler.prompt_tokens_computed
        while self.step():
            pass
        assert not self.scheduler.running
        assert self.scheduler.pool.held == 0
        self.scheduler.pool.check()
        return self.scheduler.prompt_tokens_computed - before

    def cost_of(self, prompt, tokens=1, **fields):
        self.submit(prompt, tokens, **fields)
        return self.finish()
