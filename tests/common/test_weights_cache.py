"""Workers share one copy of the packed weights, and never get a stale or damaged one."""

import fcntl
import gc
import itertools
import os
import shutil
import signal
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.loader import loaders, weights_cache
from kvrelay.loader.weights_cache import WeightsCache
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.matrix import Matrix
from tests.common.test_lora import adapt
from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import wait_until
from tests.support.engines import generate, load_engine, prompt_of
from tests.support.quantizers import compressed_fp4, gptq

REQUEST = EngineRequest(prompt_of(20), SamplingParams(max_tokens=4, top_logprobs=2))
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 8}


def outcome(model, cache="off", **flags):
    engine = load_engine(model, weights_cache=str(cache), **flags)
    return generate(engine, REQUEST), engine.weights_digest


def matrices(size=1000):
    return [Matrix(torch.arange(size, dtype=torch.uint8), torch.float32, 1, 1, False, 1), None]


def load(cache, key, pack=matrices, size=1000):
    return cache.load(key, size, pack, lambda: f"digest of {key}")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("save", "dtype"),
    [
        (lambda to: models.save(CASES["gpt-oss"].model().bfloat16(), to), "auto"),
        (lambda to: models.save(models.random_model(tie_word_embeddings=True), to), "int4"),
        (lambda to: gptq(models.random_model(**WIDE), to, 4, 32, sym=False, desc_act=True), "auto"),
        (lambda to: compressed_fp4(models.random_model(**WIDE), to, "NVFP4A16"), "auto"),
    ],
    ids=["experts and biases", "tied", "reordered", "factors"],
)
def test_a_restart_packs_nothing_and_has_the_same_bits_and_digest(
    tmp_path, monkeypatch, save, dtype
):
    model, cache = save(tmp_path / "model"), tmp_path / "cache"
    expected = outcome(model, weights_dtype=dtype)
    assert outcome(model, cache, weights_dtype=dtype) == expected
    monkeypatch.setattr(loaders, "pack_matrices", lambda *_: pytest.fail("it packed again"))
    assert outcome(model, cache, weights_dtype=dtype) == expected
    [file] = cache.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (cache, file)] == [0o700, 0o600]


def test_whatever_changes_the_weights_misses(tmp_path, tiny_model):
    model, cache = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "cache"
    seen = []

    def check(**flags):
        seen.append(found := outcome(model, cache, **flags))
        assert found == outcome(model, **flags)
        assert seen.count(found) == 1

    def overwrite(path, name):
        """In place, with the same size and modification time, as `cp -p` may."""
        before, tensors = path.stat(), load_file(path)
        changed = {k: -v if name in k else v.clone() for k, v in tensors.items()}
        save_file(changed, tmp_path / "new", {"format": "pt"})
        path.write_bytes((tmp_path / "new").read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert path.stat().st_size == before.st_size

    check()
    check(weights_dtype="int8")
    check(load_format="random")
    overwrite(model / "model.safetensors", "down_proj")
    check()
    adapt(models.random_model(), adapter := tmp_path / "adapter")
    check(lora=str(adapter))
    models.edit_json(adapter / "adapter_config.json", lora_alpha=3)
    check(lora=str(adapter))


@pytest.mark.parametrize("cached", [False, True])
def test_files_that_change_during_a_load_stop_it_and_nothing_of_it_is_kept(
    tmp_path, tiny_model, monkeypatch, cached
):
    model, cache = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "cache"
    if cached:
        outcome(model, cache)

    def load_and_replace(*arguments, load_floats=loaders.load_floats):
        Path(shutil.copy(model / "model.safetensors", model / "new")).rename(
            model / "model.safetensors"
        )
        return load_floats(*arguments)

    monkeypatch.setattr(loaders, "load_floats", load_and_replace)
    with pytest.raises(StartupError, match="files changed while they were loaded"):
        outcome(model, cache)
    assert len(names_in(cache)) == cached


@pytest.mark.parametrize(("kind", "used"), [("ext4", True), ("tmpfs", False), ("nfs4", False)])
def test_the_default_folder_is_used_only_on_a_local_disk(tmp_path, monkeypatch, kind, used):
    mounts = [SimpleNamespace(mountpoint=p, fstype=k) for p, k in [(tmp_path, kind), ("/", "xfs")]]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = weights_cache.open_cache(None)
    assert (cache and cache.folder) == (tmp_path / "kvrelay/weights" if used else None)
    assert weights_cache.open_cache(str(tmp_path)).folder == tmp_path


@pytest.mark.parametrize("place", [0, 500, -30, -10, -1, "cut", "empty"])
def test_a_damaged_file_is_packed_again(tmp_path, caplog, place):
    load(cache := WeightsCache(tmp_path), "a")
    data = bytearray((path := tmp_path / "a.packed").read_bytes())
    if isinstance(place, int):
        data[place] ^= 1
    path.write_bytes({"cut": data[:-64], "empty": b""}.get(place, data))
    [matrix, none], digest = load(cache, "a")
    assert (torch.equal(matrix.data, matrices()[0].data), none, digest) == (
        True,
        None,
        "digest of a",
    )
    assert "is damaged" in caplog.text


def test_of_workers_that_start_together_only_one_packs(tmp_path):
    packings, everyone = [], threading.Barrier(6)

    def pack():
        packings.append(1)
        return matrices(1 << 22)

    def start(_):
        everyone.wait()
        return load(WeightsCache(tmp_path), "a", pack).hashed

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(start, range(6))) == {"digest of a"}
    assert (packings, names_in(tmp_path)) == ([1], ["a.packed"])


def test_a_frozen_packer_is_given_up_on_and_a_dead_ones_file_is_taken_over(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(weights_cache, "STALL_SECONDS", 0.1)
    (tmp_path / "b.partial").write_text("of another dead one")
    with (tmp_path / "a.partial").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        held.write("half")
        assert load(cache := WeightsCache(tmp_path), "a") is None
    assert "has added nothing" in caplog.text
    assert load(cache, "a").hashed == "digest of a"
    assert names_in(tmp_path) == ["a.packed"]


def test_only_unused_files_go_and_the_least_recently_used_first(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    in_use = load(cache := WeightsCache(tmp_path), "in-use")
    for key in "abc":
        load(cache, key)
    for age, path in enumerate(sorted(tmp_path.iterdir(), reverse=True)):
        os.utime(path, (100 - age, 100 - age))
    os.utime(tmp_path / "in-use.packed", (1, 1))
    load(cache, "a")
    gc.collect()
    monkeypatch.setattr(
        weights_cache, "MOST_UNUSED_BYTES", 2 * (tmp_path / "a.packed").stat().st_size
    )
    load(cache, "d")
    assert names_in(tmp_path) == ["a.packed", "c.packed", "d.packed", "in-use.packed", "notes.txt"]
    assert torch.equal(in_use.matrices[0].data, matrices()[0].data)


@pytest.mark.parametrize(
    "trouble", ["full", "fills up", "not a folder", "fails midway", "another's"]
)
def test_a_worker_starts_without_a_cache_that_it_cannot_use(
    tmp_path, tiny_model, monkeypatch, caplog, trouble
):
    def write_some(file, matrices, digest):
        file.write(next(iter(matrices)).data.numpy())
        raise OSError(28, "No space left on device")

    expected, folder = outcome(tiny_model), tmp_path / "cache"
    if trouble == "full":
        monkeypatch.setattr(weights_cache, "_room", lambda *_: 100)
    elif trouble == "fills up":
        spare = itertools.chain([1e9] * 4, itertools.repeat(0))
        monkeypatch.setattr(weights_cache, "_room", lambda *_: next(spare))
    elif trouble == "not a folder":
        folder.write_text("")
    elif trouble == "fails midway":
        monkeypatch.setattr(weights_cache, "write_packed", write_some)
    else:
        outcome(tiny_model, folder)
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert outcome(tiny_model, folder) == expected
    assert "the weights are not shared" in caplog.text
    assert not list(folder.glob("*.partial"))


@pytest.mark.parametrize(
    ("free_gib", "size_gib", "fits"),
    [(100, 69, True), (100, 71, False), (20, 0.9, True), (20, 1.1, False)],
)
def test_the_cache_spares_the_disk_and_yet_holds_a_small_model_on_a_full_one(
    tmp_path, monkeypatch, free_gib, size_gib, fits
):
    disk = SimpleNamespace(total=200 << 30, free=free_gib << 30)
    monkeypatch.setattr(weights_cache.shutil, "disk_usage", lambda _: disk)
    cache, size = weights_cache.WeightsCache(tmp_path), int(size_gib * 2**30)
    assert cache.has_room(size) == fits
    assert (cache.load("key", size, list, lambda: "digest") is not None) == fits


def test_a_splits_workers_map_one_file_and_so_does_a_restarted_one(fleet):
    def mapped(name):
        maps = psutil.Process(fleet[name].process.pid).memory_maps()
        return [Path(each.path).stat().st_ino for each in maps if each.path.endswith(".packed")]

    expected = fleet.start().complete(prompt_of(30), max_tokens=3, temperature=0)["choices"]
    [file] = mapped("prefill0")
    assert mapped("decode0") == [file]
    fleet["decode0"].signal(signal.SIGKILL)
    fleet["decode0"].exit_code()
    fleet.restart("decode0")
    assert mapped("decode0") == [file]
    wait_until(lambda: fleet.client.is_ready())
    assert fleet.client.complete(prompt_of(30), max_tokens=3, temperature=0)["choices"] == expected


def test_an_update_is_deleted_once_it_is_unused_and_another_is_packed(tmp_path):
    cache, update = WeightsCache(tmp_path), weights_cache.UPDATE
    for key in ("first", f"{update}1"):
        load(cache, key)
    gc.collect()
    served = load(cache, f"{update}2")
    assert load(cache, f"{update}3").hashed != served.hashed
    assert names_in(tmp_path) == ["first.packed", f"{update}2.packed", f"{update}3.packed"]
