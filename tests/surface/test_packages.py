"""What users install: the two wheels, and the build of torch that `make` chooses."""

import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
import threading
import tomllib
import zipfile
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import trustme
from packaging.requirements import Requirement

from tests.support.cluster import free_ports

ROOT = Path(__file__).parents[2]
CLIENT = "clients/python"
HAS_GPU = Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi"))

PROGRAM = """
import asyncio, importlib.util, sys

assert not any(map(importlib.util.find_spec, ["torch", "numpy", "nixl_cu13", "kvrelay_kernels"]))
sys.modules.update(resource=None, fcntl=None)  # As on Windows.

import grpc
from kvrelay.client import AsyncClient, Client
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc

address, authority = sys.argv[1:]
with Client(address, timeout=60) as client:
    print(client.generate("z", temperature=0, max_tokens=3).result().text)

async def main():
    async with AsyncClient(address, timeout=60) as client:
        print((await client.generate("a", temperature=0, max_tokens=3).result()).text)

asyncio.run(main())
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    request = inference_pb2.SelectRequest(prompt="a", candidates=["x", "b"])
    print(inference_pb2_grpc.InferenceStub(channel).Select(request, timeout=60).text)

Client(address, tls=authority).close()  # The library that reads this file is imported only now.
"""


def copy_sources(folder):
    """Wheels are built from a copy, since setuptools leaves files beside its sources."""
    leftovers = shutil.ignore_patterns("__pycache__", "build", "*.egg-info", "*.so")
    for name in ("cli", "clients", "common", "kernels", "proto", "services"):
        shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(project):
    """With no compiler, which leaves out the server's C kernels."""
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    env = os.environ | {"CC": "false"}
    subprocess.run([sys.executable, "-c", build], cwd=project, env=env, check=True)
    [wheel] = project.glob("dist/*.whl")
    return wheel


@pytest.fixture(scope="module")
def client_wheel(tmp_path_factory):
    return build_wheel(copy_sources(tmp_path_factory.mktemp("sources")) / CLIENT)


def link_dependencies(distribution, folder):
    """Links into `folder` what the distribution requires, and what that requires in turn."""
    for each in map(Requirement, distribution.requires or []):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            needed = importlib.metadata.distribution(each.name)
            for file in needed.files:
                if ".." not in file.parts and not (link := folder / file).is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file.locate())
            link_dependencies(needed, folder)


def test_the_client_calls_a_cluster_with_only_what_it_declares(client_wheel, scripted, tmp_path):
    shutil.unpack_archive(client_wheel, site := tmp_path / "site", "zip")
    [client] = importlib.metadata.distributions(path=[str(site)])
    link_dependencies(client, site)
    trustme.CA().cert_pem.write_to_path(authority := tmp_path / "authority.pem")
    # -S hides every installed package, and -E hides PYTHONPATH. That leaves the current folder.
    command = [sys.executable, "-S", "-E", "-c", PROGRAM, scripted.grpc_address, authority]
    assert subprocess.check_output(command, cwd=site, text=True).split() == ["abc", "bcd", "b"]


def test_the_clients_wheel_is_typed_and_for_any_platform(client_wheel):
    assert client_wheel.name.endswith("-py3-none-any.whl")
    types = {"kvrelay/py.typed", "kvrelay_proto/py.typed", "kvrelay_proto/v1/inference_pb2.pyi"}
    with zipfile.ZipFile(client_wheel) as wheel:
        assert types <= set(wheel.namelist())


def test_the_client_has_the_servers_version_and_bounds():
    server, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / CLIENT)
    )
    assert client["version"] == server["version"]
    # The server gets OpenTelemetry's API through its SDK.
    bounds = {each.replace("telemetry-api", "telemetry-sdk") for each in client["dependencies"]}
    assert bounds <= set(server["dependencies"])


@pytest.mark.thorough
def test_the_servers_wheel_has_no_file_of_an_earlier_build(tmp_path):
    (removed := copy_sources(tmp_path) / "common/kvrelay/removed.py").touch()
    build_wheel(tmp_path)
    removed.unlink()
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        assert "kvrelay/client/clients.py" in wheel.namelist()
        assert "kvrelay/removed.py" not in wheel.namelist()


@pytest.fixture
def cpu_index(tmp_path):
    """A package index with an empty CPU build of the pinned torch, and none of its dependencies."""
    pins = (ROOT / "constraints.txt").read_text().split()
    [version] = (pin.removeprefix("torch==") + "+cpu" for pin in pins if pin.startswith("torch=="))
    (folder := tmp_path / "index/torch").mkdir(parents=True)
    with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            "Requires-Dist: sympy\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"torch-{version}.dist-info/{name}", text)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def make(tmp_path):
    """Runs make in `tmp_path`, with none of this host's settings. pip installs into `site`."""
    for name in ("Makefile", "constraints.txt", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch()
    (python := tmp_path / ".venv/bin/python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\n')
    python.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "no_proxy": "*"}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_TARGET": "site", "PIP_NO_CACHE_DIR": "1"}
    env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def run(*arguments):
        command = ["make", "--silent", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    return run


def test_make_takes_the_cpu_build_from_its_index(make, cpu_index, tmp_path):
    make(".venv/installed-torch", "TORCH=cpu", f"TORCH_INDEX_URL={cpu_index}")
    assert list(tmp_path.glob("site/torch-*+cpu.dist-info"))


def test_make_goes_on_if_that_index_cannot_be_reached(make):
    closed = "http://127.0.0.1:{}".format(*free_ports(1))
    assert "no CPU build" in make(".venv/installed-torch", "TORCH=cpu", f"TORCH_INDEX_URL={closed}")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no NVIDIA driver")
@pytest.mark.parametrize("target", ["run", "test"])
def test_only_a_machine_with_no_gpu_asks_for_the_cpu_build(make, target, tmp_path):
    commands = make("--dry-run", target)
    assert commands.index("/whl/cpu") < commands.index("--editable")
    assert "/whl/cpu" not in make("--dry-run", target, "TORCH=cuda")
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "/whl/cpu" not in make("--dry-run", target)
