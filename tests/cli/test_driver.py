"""What a worker says of a driver that cannot run its CUDA build. The driver is a stand-in."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from kvrelay_cli import services
from kvrelay_cli.main import main
from kvrelay_kernels.backends import CUDA, choose_backend

pytest.importorskip("triton")


@pytest.fixture
def install_driver(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.delenv("KVRELAY_KERNELS", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(services, "_begin_loading", lambda: None)
    load = ctypes.CDLL

    def install(version, status=0):
        def find(name, *rest, **options):
            if name != "libcuda.so.1":
                return load(name, *rest, **options)
            if version is None:
                raise OSError("cannot open shared object file")
            return SimpleNamespace(
                cuDriverGetVersion=lambda out: out.__setitem__(0, version),
                cuInit=lambda flags: status,
                cuGetErrorString=lambda status, out: out.__setitem__(0, b"no device"),
            )

        monkeypatch.setattr(ctypes, "CDLL", find)

    return install


@pytest.mark.parametrize("command", ["decode", "up"])
@pytest.mark.parametrize(
    ("driver", "words"),
    [
        ((None,), "libcuda.so.1 was not found"),
        ((12080,), "CUDA 12.8, but torch was built for CUDA 13.0: upgrade the driver to 580"),
        ((13000, 100), "did not start (no device, CUDA error 100)"),
    ],
)
def test_a_driver_that_cannot_serve_gets_one_sentence(install_driver, command, driver, words):
    install_driver(*driver)
    arguments = [command, "--device", "cuda", "--model", "/absent"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    [sentence] = result.output.splitlines()
    assert (result.exit_code, words in sentence) == (1, True), sentence


@pytest.mark.parametrize(("built_for", "version"), [("13.2", 13000), ("12.8", 13010)])
def test_a_driver_of_that_major_version_or_a_later_one_will_do(
    install_driver, monkeypatch, built_for, version
):
    install_driver(version)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert choose_backend("cuda") == CUDA
