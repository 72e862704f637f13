"""The release workflow: its lint, its order, and those of its steps that need no registry."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.helm.chart import CHART, ROOT, program, run

WORKFLOW = ROOT / ".github/workflows/release.yaml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
REGISTRY = "registry.invalid/owner"


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(CHART, tmp_path / "helm/kvrelay")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def step(name, checkout, **variables):
    """Runs the step whose name begins so, as GitHub would."""
    steps = [each for job in JOBS.values() for each in job["steps"]]
    [script] = (each["run"] for each in steps if each.get("name", "").startswith(name))
    env = os.environ | {"GITHUB_REF_NAME": f"v{VERSION}", "REGISTRY": REGISTRY} | variables
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)


def test_actionlint():
    run("actionlint", WORKFLOW)


def test_the_images_check_passes_on_a_split_cluster(fleet):
    [script] = (each["run"] for each in JOBS["build"]["steps"] if "smoke.py" in each.get("run", ""))
    command = script.splitlines()[-1].replace("http://127.0.0.1:8000", fleet.start().url)
    done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True)
    assert (done.stderr, done.stdout.partition(":")[0]) == ("", "The answer")


def test_only_the_last_job_can_publish_and_only_if_the_others_passed():
    assert set(JOBS["publish"]["needs"]) == JOBS.keys() - {"check", "publish"}
    assert any(".ci/run" in each.get("run", "") for each in JOBS["test"]["steps"])
    for name, job in JOBS.items():
        text = yaml.safe_dump(job)
        assert "if" not in job
        assert "continue-on-error" not in text
        assert ("secrets." in text) == ("permissions" in job) == (name == "publish")
    assert JOBS["test"]["needs"] == JOBS["build"]["needs"] == "check"


def test_the_tag_of_this_version_passes(checkout):
    assert step("Check the tag", checkout).returncode == 0


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("pyproject.toml", "version"),
        ("helm/kvrelay/Chart.yaml", "version"),
        ("helm/kvrelay/Chart.yaml", "appVersion"),
    ],
)
def test_a_version_that_differs_from_the_tag_is_named(checkout, file, key):
    lines = (checkout / file).read_text().splitlines(keepends=True)
    changed = [line.replace(VERSION, "9.9.9") if line.startswith(key) else line for line in lines]
    (checkout / file).write_text("".join(changed))
    result = step("Check the tag", checkout)
    assert result.returncode == 1
    assert f"but {key} in {Path(file).name} is 9.9.9" in result.stdout


def test_a_missing_registry_is_named(checkout):
    result = step("Check the tag", checkout, REGISTRY="")
    assert (result.returncode, "variable REGISTRY" in result.stdout) == (1, True)


def test_the_packaged_chart_runs_the_published_image(checkout):
    path = f"{Path(program('helm')).parent}:{os.environ['PATH']}"
    assert step("Package the chart", checkout, PATH=path).returncode == 0
    rendered = run("helm", "template", checkout / f"dist/kvrelay-{VERSION}.tgz")
    images = {line.strip() for line in rendered.splitlines() if line.strip().startswith("image:")}
    assert images == {f'image: "{REGISTRY}/kvrelay:{VERSION}"'}
