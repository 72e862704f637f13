"""What can be checked of the Dockerfile without building it. test_built_image.py builds it."""

import importlib.util
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.helm import chart
from tests.helm.chart import ROOT, container, render, run
from tests.support.cluster import Process, free_ports, wait_until

RDMA_SCRIPT = "helm/image/use-system-rdma.sh"


def instructions(target):
    """Those of a stage, after those of the stages that it is built on."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    found = re.search(rf"^FROM (\S+) AS {target}\n(.*?)(?=^FROM|\Z)", text, re.M | re.S)
    own = [line for line in found[2].splitlines() if line and not line.startswith("#")]
    return own if found[1].startswith("$") else instructions(found[1]) + own


def variables(target):
    lines = [line for line in instructions(target) if line.startswith("ENV ")]
    return dict(word.split("=", 1) for line in lines for word in shlex.split(line)[1:])


def test_hadolint():
    run("hadolint", ROOT / "Dockerfile")


def test_make_image_gives_the_names_that_the_chart_uses():
    gpus = render(file=chart.VALUES_FILES["h100-prefill-l4-decode"])
    for target, used in {
        "cpu": container(render(), "decode"),
        "cuda": container(gpus, "l4"),
    }.items():
        command = ["make", "--dry-run", "image", f"TARGET={target}"]
        shown = subprocess.check_output(command, cwd=ROOT, text=True)
        assert f"--target {target} --tag {used['image']} " in shown


def test_the_build_context_has_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = project["tool"]["setuptools"]["packages"]["find"]["where"]
    kept = (ROOT / ".dockerignore").read_text().split()
    assert all(f"!{folder.split('/')[0]}" in kept for folder in folders)
    assert f"!{Path(RDMA_SCRIPT).parent}" in kept


def test_the_cuda_image_finds_the_driver_where_gke_mounts_it():
    assert "/usr/local/nvidia/lib64" in variables("cuda")["LD_LIBRARY_PATH"].split(":")
    assert variables("cuda")["PATH"].split(":") == ["$PATH", "/usr/local/nvidia/bin"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_has_rdma_core_and_does_not_trust_the_network(target):
    steps = instructions(target)
    assert any(re.search("apt-get install.* ibverbs-providers", step) for step in steps)
    assert any(re.search(r"pip install.*kvrelay-.*&& sh \S+/use-system-rdma", s) for s in steps)
    assert not any(re.search("trusted.network", step, re.I) for step in steps)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("command", ["up", "gateway --workers 127.0.0.1:{}", "prefill", "decode"])
def test_a_container_with_no_protection_stops_and_names_the_way_out(tiny_model, command):
    env = {name: value for name, value in variables("cpu").items() if name.startswith("KVRELAY_")}
    arguments = command.format(*free_ports(1)).split()
    with Process(*arguments, "--model", tiny_model, env=env) as process:
        wait_until(lambda: process.popen.poll() is not None)
        assert (process.popen.returncode, "--trusted-network" in process.output()) == (1, True)


@pytest.mark.parametrize("complete", [True, False])
def test_the_rdma_script_links_ucx_to_the_system_or_stops_the_build(tmp_path, complete):
    """The wheel's own libraries stand in for the system's, so rdma-core need not be installed."""
    nixl = importlib.util.find_spec("nixl_cu13") or pytest.skip("needs NIXL")
    installed = Path(nixl.origin).parents[1] / "nixl_cu13.libs"
    wheel, system = tmp_path / "wheel", tmp_path / "system"
    (wheel / "ucx").mkdir(parents=True)
    system.mkdir()
    for path in installed.glob("*.so*"):
        (wheel / path.name).symlink_to(path)
    for name in ("libibverbs", "libmlx5"):
        (system / f"{name}.so.1").symlink_to(*installed.glob(f"{name}-*"))
    for module in ("ib", "ib_mlx5", "ib_efa"):  # The real ib_efa needs the system's libefa.
        real = installed / "ucx/libuct_ib.so.0.0.0"
        (wheel / f"ucx/libuct_{module}.so.0.0.0").write_bytes(real.read_bytes())
    if not complete:
        next(wheel.glob("libucs-*")).unlink()

    command = ["sh", ROOT / RDMA_SCRIPT, wheel, system]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "does not load" in result.stderr) == (not complete, not complete)
    for name in ("libibverbs", "libmlx5"):
        assert next(wheel.glob(f"{name}-*")).readlink() == system / f"{name}.so.1"
