"""The manual's commands and examples run, with a tiny model and free ports in place of theirs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model

from docs import generate
from kvrelay_cli.main import main
from kvrelay_cli.supervisor import Supervisor
from tests.helm import chart
from tests.support import models
from tests.support.cluster import Client, free_ports, wait_until
from tests.support.fleet import Service
from tests.support.mtp import Mtp

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_MTP = "Qwen/Qwen3.5-0.8B"
MODELS = r"HuggingFaceTB/[\w-]+|NAME_OR_DIR|\bBASE\b"
SERVICES = r"kvrelay (prefill|decode|gateway) "
# These need a registry or a Kubernetes cluster. tests/helm does the same on one of its own.
ELSEWHERE = ("pip ", "helm ", "kubectl ")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


COMMANDS = [
    re.sub(r"\s+# .*", "", line).removeprefix(".venv/bin/")
    for block in blocks("sh")
    for line in block.replace("\\\n", "").splitlines()
]
[TENANTS] = (each for each in blocks("yaml") if each.startswith("tenants:"))
LAUNCHES = [each for each in COMMANDS if "kvrelay up" in each]
TARGETS = [each for each in COMMANDS if each.startswith("make ")]
STARTS = [each for each in COMMANDS if re.match(SERVICES, each)]
CALLS = [
    c for c in COMMANDS if c not in LAUNCHES + TARGETS + STARTS and not c.startswith(ELSEWHERE)
]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("command", LAUNCHES)
def test_a_cluster_comes_up_and_answers(command, fleet, tiny_model, tmp_path, monkeypatch):
    """Its services are forked, which is many times quicker than `up` starts them."""
    monkeypatch.chdir(tmp_path)
    Path("keys.txt").write_text("first\n")
    Path("tenants.yaml").write_text(TENANTS.replace("sk-ops-4f1c9a", "first"))
    adapter = LoraConfig(target_modules="all-linear")
    get_peft_model(models.random_model(), adapter).save_pretrained("adapter")
    http_port, grpc_port, collector_port = free_ports(3)
    if WITH_MTP in command:
        command = command.replace(WITH_MTP, str(Mtp(models.hybrid_model()).save(tmp_path / "qwen")))
    command = re.sub(MODELS, str(tiny_model), command).replace("0.0.0.0", "127.0.0.1")
    command = re.sub(
        r"~|\.(?=/adapter)", str(tmp_path), command.replace("4317", f"{collector_port}")
    )
    words = shlex.split(re.sub(r"keys.txt|tenants.yaml|\.$", rf"{tmp_path}/\g<0>", command))
    env = dict(word.split("=", 1) for word in words[: words.index("kvrelay")])
    env |= {"KVRELAY_MODEL": str(tiny_model), "KVRELAY_KV_TOKENS": "4096"}
    ports = ["--http-port", str(http_port), "--grpc-port", str(grpc_port)]
    children = []
    monkeypatch.setattr(Supervisor, "run", lambda self, *_: children.extend(self._children))
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        main([*words[words.index("kvrelay") + 1 :], *ports], standalone_mode=False)
    assert len(children) >= 3
    if "cuda" in command:  # Triton's interpreter would take minutes; test_pairs.py runs these.
        return
    for child in children:
        arguments = [re.sub(r"^/dev/fd/\d+", f"{tmp_path}/cores", a) for a in child.arguments]
        fleet.services[child.name] = Service(fleet, child.name, [child.service, *arguments], env)
    wait_until((client := Client(http_port, api_key="first")).is_ready)
    assert client.complete([5] * 20, max_tokens=3, ignore_eos=True)["usage"]["total_tokens"] == 23


def test_services_start_one_at_a_time(fleet):
    ports = dict(zip(("50061", "50062", "http", "grpc"), map(str, free_ports(4)), strict=True))
    for command in STARTS:
        name, flags = re.sub(r"5006\d", lambda port: ports[port[0]], command).split(" ", 2)[1:]
        if name == "gateway":
            flags += " --http-port {http} --grpc-port {grpc}".format(**ports)
        fleet._add(name, f"{name} {flags}" + " --kv-tokens 4096" * (name != "gateway"))
    wait_until((client := Client(ports["http"])).is_ready)
    wait_until(lambda: client.request("/status")[1]["mode"] == "split")


@pytest.mark.thorough
def test_calls_to_a_running_cluster(fleet, tmp_path):
    for name in ("prefill-0", "decode-0", "decode-1"):
        fleet.add_worker(name)
    client = fleet.add_gateway(flags="--default-max-tokens 8")
    rows = "".join(f"2023-11-16 18:15:46.{index:07},40,8\n" for index in range(0, 4000, 1000))
    (tmp_path / "azure.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    env = os.environ | {"KVRELAY_URL": client.url, "KVRELAY_MAX_TOKEN_ID": "255", "no_proxy": "*"}
    env |= {"KVRELAY_REQUESTS": "2", "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    scripts = [shlex.join([sys.executable, "-c", block]) for block in blocks("python")]
    client.complete([5] * 20, max_tokens=60, ignore_eos=True)  # Steps for `kvrelay plan` to fit.
    for command in (*scripts, *CALLS):
        if not shutil.which(command.split()[0], path=env["PATH"]):
            assert command.startswith(("curl", "grpcurl"))
            continue
        for theirs, ours in {
            "http://127.0.0.1:8000": client.url,
            "127.0.0.1:50051": client.grpc_address,
            "--rate 0.5,1,2": "--rate 50,100",
            "--rate 0.5": "--rate 1000",
            "--seconds 60": "--seconds 0",
            "--output-tokens 50": "--output-tokens 2",
            "--concurrency 1,4,16": "--concurrency 1,2 --output-tokens 4",
            "--requests 200": "--requests 4",
            "b.json": "a.json",
            "curl http": "curl --fail http",
        }.items():
            command = command.replace(theirs, ours)
        subprocess.run(["sh", "-c", command], cwd=tmp_path, env=env, check=True)


@pytest.mark.parametrize("command", TARGETS)
def test_make_has_the_target(command):
    words = shlex.split(command.partition("&&")[0])
    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True)


def test_the_chart_takes_the_values(tmp_path):
    for block in {*blocks("yaml")} - {TENANTS}:
        (file := tmp_path / "values.yaml").write_text(block)
        assert chart.render(file=file)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    """The site cannot link to a file outside docs/, so pages give its path from the root."""
    folders = r"benchmarks|cli|common|examples|helm|kernels|proto|services|tests|\.ci|\.github"
    for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("name", generate.TABLES)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == generate.page(name), "run `make docs`"


def test_the_page_of_metrics_has_all_that_are_served():
    """test_names.py holds names.txt equal to a real cluster's scrapes."""
    names = Path(__file__).with_name("names.txt").read_text()
    served = set(re.findall(r"^metrics: (\S+) (\w+)$", names, re.M))
    assert served
    assert served <= set(re.findall(r"^\| `(\S+)` \| (\w+) \|", generate.metric_tables(), re.M))


def test_the_site_builds_strictly_and_loads_nothing_from_elsewhere(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert (tmp_path / "index.html").exists()
    remote = r"<(?:script|link|img)\b[^>]*\b(?:src|href)=\"(?:https?:)?//[^>]*>"
    for page in tmp_path.rglob("*.html"):
        assert not re.findall(remote, page.read_text()), page.name
