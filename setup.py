"""Builds the C kernels. Everything else is in pyproject.toml."""

from glob import glob
from tempfile import TemporaryDirectory

from setuptools import Extension, setup

SOURCES = "kernels/kvrelay_kernels/cpu/csrc"

FLAGS = [
    "-O3",
    "-g0",
    "-std=gnu11",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-fast-math",
    "-fno-math-errno",
    "-ffp-contract=off",  # The same bits on every backend: the compiler fuses nothing.
]

if __name__ == "__main__":
    # A plain shared library, loaded by cffi. Optional, so that it installs without a compiler.
    library = Extension(
        "kvrelay_kernels.cpu._library",
        sources=sorted(glob(f"{SOURCES}/*.c")),
        depends=sorted(glob(f"{SOURCES}/*.h")),
        extra_compile_args=FLAGS,
        libraries=["m", "pthread"],
        optional=True,
    )
    # setuptools never empties build/, so files of an earlier version would get into the wheel.
    with TemporaryDirectory() as scratch:
        setup(ext_modules=[library], options={"build": {"build_base": scratch}})
