import os
import sys

import pytest

from kvrelay.runtime import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
GIB = 1 << 30


@pytest.mark.parametrize(
    ("own", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 2, GIB),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "max"}, 1, None),
        (
            "0::/pod/container",
            {"pod/container/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}
            | {"pod/container/memory.max": 2 * GIB, "pod/memory.max": GIB},
            3,
            GIB,
        ),
        (
            "4:cpu,cpuacct:/hidden\n3:memory:/hidden\n0::/",
            {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": GIB},
            4,
            GIB,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, None),
    ],
)
def test_a_container_is_sized_by_its_cgroup(tmp_path, monkeypatch, own, files, cores, memory):
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    total, free = host.memory_bytes()
    assert (host.usable_cores(), total) == (cores, memory or host.psutil.virtual_memory().total)
    assert free < total
