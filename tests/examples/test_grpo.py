"""examples/grpo.py, run as a user would run it, against real split clusters."""

import contextlib
import filecmp
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from kvrelay.runtime.flags import DEFAULT_MODEL
from tests.support.cluster import wait_until
from tests.support.collector import Scrape
from tests.support.fleet import Fleet

ROOT = Path(__file__).parents[2]
TRAINERS = ROOT / "build/tools/trainers"
STEPS = 3

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        not (TRAINERS / "installed").exists(),
        reason="TRL is not in build/tools/trainers: `make test-all` installs it there",
    ),
]


@pytest.fixture
def scratch(tmp_path):
    """Each checkpoint is over 500 MB, which pytest would keep."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@contextlib.contextmanager
def training(url, root):
    folders = [str(TRAINERS / "site-packages"), os.environ.get("PYTHONPATH")]
    command = [sys.executable, ROOT / "examples/grpo.py", "--url", url, "--weights-root", root]
    with subprocess.Popen(
        [*command, "--steps", str(STEPS)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))},
    ) as script:
        try:
            yield script
        finally:
            script.kill()


def kill_in_a_rollout(fleet, script):
    """It is the only decode worker, so the rollout can end only once it has the latest weights."""
    worker = fleet["decode0"]
    worker.switch("killed_midway").touch()  # SIGKILL, once a request has its first few tokens.
    wait_until(lambda: worker.process.exitcode is not None or script.poll() is not None, 300)
    assert worker.process.exitcode == -signal.SIGKILL
    version, before = fleet.status("prefill0")["weight_version"], len(worker.output())
    assert not version.endswith("-step-0")
    worker.start()
    wait_until(lambda: f"now serves the weights {version!r}" in worker.output()[before:], 300)


def logprobs(client):
    return client.choice("The sea is", max_tokens=4, logprobs=0)["logprobs"]["token_logprobs"]


def train(root, *, with_a_kill):
    """Returns the last checkpoint's file, and all else that two runs must agree on."""
    root.mkdir()
    with Fleet(DEFAULT_MODEL) as fleet:
        flag = f"--weights-root {root}"
        client = fleet.start(prefill_flags=flag, decode_flags=flag)
        untrained = logprobs(client)
        with training(client.url, root) as script:
            output = script.stdout.readline()
            assert output.startswith("step 1:")
            if with_a_kill:
                kill_in_a_rollout(fleet, script)
            output += script.stdout.read()
            print(output)
            assert script.wait() == 0
        assert (Scrape(f"{client.url}/metrics")("kvrelay_resumes_total") > 0) == with_a_kill
        [folder] = root.iterdir()
        assert folder.name.endswith(f"-step-{STEPS}")
        assert [worker["weight_version"] for worker in client.workers()] == [folder.name] * 2
        served = logprobs(client)
        assert served != untrained
    steps = re.findall(r"reward (\S+), gradient norm (\S+),", output)
    assert [float(norm) > 0 for _, norm in steps] == [True] * STEPS
    [digest] = re.findall(r"digest: (\w{64})", output)
    return folder / "model.safetensors", (steps, digest, served)


def test_training_ends_on_the_same_weights_though_a_worker_is_killed(scratch):
    calm_file, calm = train(scratch / "calm", with_a_kill=False)
    disturbed_file, disturbed = train(scratch / "disturbed", with_a_kill=True)
    assert disturbed == calm
    assert filecmp.cmp(calm_file, disturbed_file, shallow=False)
    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).state_dict()
    assert not any(torch.equal(each, base[name]) for name, each in load_file(calm_file).items())
