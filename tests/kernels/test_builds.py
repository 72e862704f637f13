"""The same C built in other ways: with a sanitizer, and for instruction sets this CPU lacks."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.limits import build_probes
from kvrelay_kernels.backends import available_backends
from kvrelay_kernels.cpu.library import library_path

ROOT = Path(__file__).parents[2]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
SOURCES = sorted((ROOT / SETUP["SOURCES"]).glob("*.c"))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GCC's runtime libraries")


def build(folder, output, *flags, compiler="gcc", sources=SOURCES, links=()):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        command = [compiler, *SETUP["FLAGS"], "-fPIC", "-Wall", "-Werror", *flags]
        subprocess.run([*command, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run(
        [compiler, *flags, *objects, *links, "-o", folder / output, "-lm", "-pthread"], check=True
    )
    return folder / output


def run_op_tests(library, *selection, **environment):
    files = [
        Path(__file__).with_name(name)
        for name in ("test_low_rank.py", "test_ops.py", "test_quantized_kv.py", "test_sampling.py")
    ]
    # Without the services' fixtures and the plugins, which take long to import.
    bare = ("--confcutdir", files[0].parent, "--disable-plugin-autoload", "-p", "no:cacheprovider")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qsx", *bare, *files, *selection],
        env=os.environ | {"KERNELS_UNDER_TEST": str(library)} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_the_header_of_ops_is_what_their_declarations_generate():
    generated = runpy.run_path(str(ROOT / "kernels/generate.py"))["header"]()
    assert (ROOT / SETUP["SOURCES"] / "ops.h").read_text() == generated, "run kernels/generate.py"


def test_cffi_is_imported_only_when_the_library_is_needed():
    check = "import sys, kvrelay_kernels.backends; assert not {'cffi', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_benchmarks_probes_build_apart_from_the_library():
    assert build_probes(available_backends()[0]).probe_multiply_add(1, False) > 0
    assert b"probe_" not in Path(library_path()).read_bytes()


@pytest.mark.thorough
def test_every_backend_is_clean_under_the_address_sanitizer(tmp_path):
    by_calls = "--param=asan-instrumentation-with-call-threshold=0"  # Compiles 5 times as fast.
    library = build(tmp_path, "asan.so", "-shared", "-O2", "-fsanitize=address", by_calls)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"  # For torch's speed.
    run_op_tests(library, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=options)


@pytest.mark.thorough
@pytest.mark.skipif("avx2" not in available_backends(), reason="the emulation needs AVX2")
@pytest.mark.skipif("avx512-bf16" in available_backends(), reason="this CPU runs them itself")
def test_the_avx512_backends_under_emulation(tmp_path):
    emulation = ("-include", ROOT / "kernels/checks/emulate_avx512.h", "-Wno-psabi")
    run_op_tests(build(tmp_path, "emulated.so", "-shared", "-O1", *emulation), "-k", "avx512")


@pytest.mark.thorough
@pytest.mark.skipif(
    platform.machine() != "x86_64"
    or not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs qemu-aarch64 and aarch64-linux-gnu-gcc on x86",
)
def test_arm_gives_the_bits_that_x86_gives(tmp_path):
    digest, cross = ROOT / "kernels/checks/digest.c", "aarch64-linux-gnu-gcc"
    native = build(tmp_path, "native", sources=[digest], links=[library_path()])
    arm = build(tmp_path, "arm", "-static", compiler=cross, sources=[*SOURCES, digest])
    lines = [
        line.split()
        for command in ([native], ["qemu-aarch64", arm])
        for line in subprocess.check_output(command, text=True).splitlines()
    ]
    assert {"neon", "neon-dot"} <= set(dict(lines))
    assert len({digest for _, digest in lines}) == 1, lines
