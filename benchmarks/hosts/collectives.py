"""Counts the collectives of DeepSeek V3's layers on eight ranks, and the bytes that each receives.

The layers have their published widths, with random weights. There are fewer experts and a smaller
vocabulary, on which no layer's traffic depends. The last lines are the logits'.
"""

import multiprocessing
from pathlib import Path

from torch import distributed

from kvrelay.cache.manager import CacheManager
from kvrelay.distributed import collectives
from kvrelay.distributed.rendezvous import Rendezvous, start_store
from kvrelay.engine.loading import load_rank
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.scheduler.scheduler import SchedulerContext
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_kernels.backends import choose_backend

RANKS, ROWS = 8, 32
CONFIG = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1}
CONFIG |= {"n_routed_experts": 16, "n_group": 1, "topk_group": 1, "vocab_size": 1024}


def counted(calls, name, function, received):
    def call(*arguments, **options):
        calls.append((name, received(*arguments)))
        return function(*arguments, **options)

    return call


def run_rank(port, rank, expert_parallel):
    """Every rank schedules the same step for itself. Returns its calls."""
    sizes = {"kv_tokens": 1024, "max_num_seqs": ROWS, "chunk_tokens": ROWS, "threads": RANKS}
    layout = {"tensor_parallel": RANKS, "expert_parallel": expert_parallel}
    settings = EngineSettings(load_format="random", weights_cache="off", **sizes, **layout)
    backend, calls, others = choose_backend(), [], (RANKS - 1) / RANKS
    profile = MemoryProfile(Checkpoint(Path(), CONFIG), settings, backend, local_rank=rank)
    meeting = Rendezvous("127.0.0.1", port, profile.rank, RANKS, "127.0.0.1")
    runner, capacity, *_ = load_rank(profile, settings, backend, meeting)
    collectives._all_gather = counted(
        calls, "all-gather", collectives._all_gather, lambda out, own, _: out.nbytes - own.nbytes
    )
    distributed.all_reduce = counted(
        calls, "all-reduce", distributed.all_reduce, lambda whole: 2 * others * whole.nbytes
    )
    distributed.all_to_all_single = counted(
        calls,
        "all-to-all",
        distributed.all_to_all_single,
        lambda out, _, sizes, *rest: out.nbytes - 4 * sizes[rank],
    )
    scheduler = DecodeScheduler(SchedulerContext(CacheManager(capacity)))
    for token in range(ROWS):
        scheduler.submit(EngineRequest([token], SamplingParams(max_tokens=1)))
    runner.run(scheduler.schedule())
    return calls


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kvrelay.engine.loading"])
    for expert_parallel in (1, RANKS):
        store = start_store("127.0.0.1")
        with context.Pool(RANKS) as pool:
            jobs = [(store.port, rank, expert_parallel) for rank in range(RANKS)]
            every = pool.starmap(run_rank, jobs, chunksize=1)
        print(f"--tensor-parallel {RANKS} --expert-parallel {expert_parallel}")
        for same in zip(*every, strict=True):
            mean = sum(size for _, size in same) / RANKS / ROWS
            print(f"  {same[0][0]}: a rank receives {mean / 1000:.1f} kB for each token")


if __name__ == "__main__":
    main()
