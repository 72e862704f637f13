"""Draws a deployment and its requests from a seed. `everything.py` serves them."""

import random
from dataclasses import dataclass, field

import torch

from tests.support import adapters, architectures, drafters, models, mtp, pictures, vision
from tests.support.engines import C_BACKENDS

ADAPTERS = "first", "second"
LONGEST_ANSWER = 44  # Past the point at which a test can hold a stream.
GRAMMARS = {
    "none": {"min_tokens": LONGEST_ANSWER, "ignore_eos": True},
    "regex": {"guided_regex": "(one two [a-c] ){9}"},
    "schema": {
        "guided_json": {
            "type": "object",
            "properties": {"letters": {"type": "string", "minLength": 60}},
            "required": ["letters"],
        }
    },
}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1, "top_p": 0.9, "n": 2},
    "penalized": {
        "temperature": 0.8,
        "top_k": 20,
        "repetition_penalty": 1.2,
        "presence_penalty": 1,
    },
    # So few likely tokens that any drafter is often right.
    "repetitive": {"temperature": 1, "logit_bias": dict.fromkeys(("97", "98"), 14)},
}
FAULTS = (
    "none",
    "a crowd",
    "decode killed",
    "decode drained",
    "prefill killed",
    "encode killed",
    "damaged transfer",
    "lapsed lease",
)


@dataclass
class Worker:
    name: str
    flags: str
    hosts: int = 1
    backend: str = ""


@dataclass
class Request:
    body: dict = field(repr=False)
    adapter: str | None
    media: int
    grammar: str
    sampling: str
    fault: str


class Draw:
    """`numerics` has the flags that may change the bits. No other choice may."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.sees = rng.random() < 0.35
        self.family = rng.choice(list(vision.FAMILIES if self.sees else architectures.CASES))
        self._case = (
            vision.FAMILIES[self.family].text if self.sees else architectures.CASES[self.family]
        )
        self.dtype = rng.choice(["bfloat16", "bfloat16", "float16", "float32"])
        weights = rng.choice(["auto", "auto", "int8", "fp8", "int4"])
        kv = rng.choice(["auto", "auto", "fp32", "fp8", "turbo4", "turbo3"])
        self.numerics = f"--weights-dtype {weights} --kv-dtype {kv}" + self._maybe(
            0.15, " --lora {folder}/first"
        )
        has_mtp = not self.sees and self._case.kind in mtp.PUBLISHED
        self.speculation = rng.choice(
            ["", "", "ngram", "{folder}/model", "eagle3", "dflash", *["mtp"] * 4 * has_mtp]
        )
        counts = {"encode": rng.choice([0, 1, 2]) * self.sees}
        counts |= {"prefill": rng.choice([0, 1, 1, 1, 2]), "decode": rng.choice([1, 1, 2])}
        self.workers = [
            self._worker(role, number) for role, count in counts.items() for number in range(count)
        ]
        self._earlier = []

    def __str__(self):
        model = f"{self.family} in {self.dtype}, {self.numerics}"
        return "\n  ".join([model, *map(str, self.workers)])

    def save(self, folder):
        """The model, its drafter and its adapters."""
        dtype = getattr(torch, self.dtype)
        if self.sees:
            model = vision.save(vision.FAMILIES[self.family], folder / "model", dtype)
        elif self.speculation == "mtp":
            predicting = mtp.Mtp(model := self._case.model())
            model.to(dtype)
            predicting.save(folder / "model")
        else:
            models.save(model := self._case.model().to(dtype), folder / "model")
        if self.speculation in ("eagle3", "dflash"):
            _drafter(self.speculation, model.config.get_text_config()).save(
                folder / self.speculation
            )
        for seed, name in enumerate(ADAPTERS):
            model = adapters.adapt(model, folder / name, seed, **_adaptable(model)).unload()

    def request(self):
        """It often begins as an earlier one did, so that caches are hit."""
        rng = self._rng
        adapter, parts = rng.choice([None, None, *ADAPTERS]), []
        if self._earlier and rng.random() < 0.6:
            its, earlier = rng.choice(self._earlier)
            adapter = its if rng.random() < 0.8 else adapter
            parts = earlier[: rng.randint(1, len(earlier))][:4]
        parts += [self._part() for _ in range(rng.randint(not parts, 2))]
        self._earlier.append((adapter, parts))
        grammar, sampling = rng.choice(["none", *GRAMMARS]), rng.choice(list(SAMPLINGS))
        options = {"max_tokens": LONGEST_ANSWER, "ignore_eos": False, "seed": rng.randrange(99)}
        options |= GRAMMARS[grammar] | SAMPLINGS[sampling] | ({"model": adapter} if adapter else {})
        media = sum(not isinstance(part, str) for part in parts)
        body = pictures.chat(*parts, **options)
        if not self.sees:
            body["messages"][0]["content"] = "".join(parts)
        roles = {worker.name[:-1] for worker in self.workers}
        needs = {"encode killed": "encode" if media else None}
        needs |= dict.fromkeys(("prefill killed", "damaged transfer", "lapsed lease"), "prefill")
        fault = rng.choice([each for each in FAULTS if needs.get(each, "decode") in roles])
        return Request(body, adapter, media, grammar, sampling, fault)

    def _part(self):
        rng = self._rng
        if not self.sees or rng.random() < 0.5:
            return "".join(rng.choices("abc de", k=rng.choice([1, 9, 40, 130])))
        if vision.FAMILIES[self.family].takes_video and rng.random() < 0.2:
            return [pictures.noise(40, 24, rng.randrange(9999)) for _ in range(rng.randint(2, 4))]
        return pictures.noise(rng.randint(20, 70), rng.randint(20, 70), rng.randrange(9999))

    def _worker(self, role, number):
        rng, name = self._rng, f"{role}{number}"
        backend = rng.choice([C_BACKENDS[0], rng.choice(C_BACKENDS)])
        flags = [f"--threads {rng.choice([1, 1, 1, 2])}", self._maybe(0.25, "--transport grpc")]
        if role == "encode":
            return Worker(name, " ".join(filter(None, flags)), backend=backend)
        block = rng.choice([4, 6, 16, 16, 32])
        flags += [f"--block-size {block} --chunk-tokens {rng.choice([13, 37, 64, 256])}"]
        flags += [self._maybe(0.4, "--kv-tokens 1800 --max-model-len 1600"), self._caching(name)]
        if role == "decode":
            flags += [f"--mixed-prefill {rng.choice(['fair', 'skip', 'shared', 9])}"]
            flags += [self._maybe(0.2, "--max-num-seqs 3"), "--drain-seconds 0"]
        reads_hidden_states = self.speculation in ("mtp", "eagle3", "dflash")
        if self.speculation and (role == "decode" or reads_hidden_states):
            in_folder = "{folder}/" * (self.speculation in ("eagle3", "dflash"))
            flags += [f"--speculate {in_folder}{self.speculation}"]
        ranks, layout = rng.choices(_LAYOUTS, [24, 3, 1, 3, 1, 2 * self._has_experts()])[0]
        # Ranks on one host start seconds later than the forked ones that stand for hosts.
        hosts = ranks if rng.random() < 0.9 else 1
        return Worker(name, " ".join(filter(None, [*flags, layout])), hosts, backend)

    def _caching(self, name):
        disk = f"--kv-disk-dir {{folder}}/{self._rng.choice(['shared', name])}"
        return self._rng.choice(["", "", "--no-prefix-cache", "--kv-host-gib 0.02", disk, disk])

    def _has_experts(self):
        return any("experts" in name for name in (self._case.settings or {}) | self._case.features)

    def _maybe(self, chance, flags):
        return flags if self._rng.random() < chance else ""


_LAYOUTS = [
    (1, ""),
    (2, "--tensor-parallel 2"),
    (3, "--tensor-parallel 3"),
    (2, "--pipeline-parallel 2"),
    (4, "--tensor-parallel 2 --pipeline-parallel 2"),
    (2, "--expert-parallel 2"),
]


def _drafter(kind, config):
    sizes = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "head_dim": 16}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 6}
    return drafters.Drafter(kind, models.random_model(**sizes), heads)


def _adaptable(model):
    """The projections of its mixers, less those that no adapter may have."""
    kinds = "q_proj", "q_b_proj", "v_proj", "o_proj", "o_b_proj", "c_proj", "in_proj", "in_proj_qkv"
    names = [
        name
        for name, module in model.named_modules()
        if name.endswith(kinds) and hasattr(module, "weight")
        if not any(word in name for word in ("vis", "indexer", "compressor", "connector"))
    ]
    return {"target_modules": names}
