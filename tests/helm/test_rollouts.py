"""Long rollouts under load, on the stand-in node."""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pytest

from tests.helm.chart import CHART, FIRST_CHART, ROOT, FailedError
from tests.helm.release import running, values
from tests.helm.sandbox import Image
from tests.support import models, streams
from tests.support.cluster import Client

pytestmark = pytest.mark.thorough

FIRST_COMMIT = "3ec8c33"  # Version 0.1.0, from which FIRST_CHART was packaged.
WAIT = "--wait", "--timeout=10m"


@pytest.fixture
def first_source():
    """The code of FIRST_COMMIT with its kernels compiled, or None if git's history lacks it."""
    source = ROOT / f"build/source-{FIRST_COMMIT}"
    if not source.exists():
        archive = subprocess.run(["git", "-C", ROOT, "archive", FIRST_COMMIT], capture_output=True)
        if archive.returncode:
            warnings.warn(f"git lacks {FIRST_COMMIT}, so its chart runs today's code", stacklevel=1)
            return None
        source.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
            (tree := Path(scratch, "tree")).mkdir()
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
            build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
            subprocess.run(build, cwd=tree, check=True)
            tree.rename(source)
    return source.resolve()


def first_image(source):
    if not source:
        return Image({"KVRELAY_TRUSTED_NETWORK": "true"})  # Version 0.1.0 trusted any network.
    folders = [source / name for name in ("cli", "common", "kernels", "proto")]
    return Image({"PYTHONPATH": ":".join(map(str, [*folders, *source.glob("services/*")]))})


def tokens_and_logprobs(transcript):
    """Leaves out text offsets, which version 0.1.0 counted differently."""
    return {
        choice: [(ids, text, logprobs["top_logprobs"]) for ids, text, logprobs, _ in pieces]
        for choice, pieces in transcript.items()
    }


def test_from_the_first_release_to_new_weights_and_back_fails_no_request(
    tiny_model, first_source, plane, tmp_path
):
    newer = models.save(models.random_model(seed=1).bfloat16(), tmp_path / "newer")
    revisions = {"main": tiny_model, "next": newer}
    images = {"kvrelay:0.1.0": first_image(first_source)}
    with running(plane, "steps", tmp_path, revisions, images) as release:

        def upgrade(setting):
            release.helm(
                "upgrade", "kvrelay", CHART, "--reset-then-reuse-values", *WAIT, f"--set={setting}"
            )

        def settled(stage):
            """The answer, once the pods that are being replaced have gone."""
            release.wait_for_rollout()
            print(f"{stage}: {len(answers)} streams and {len(release.node.pods)} pods so far")
            return tokens_and_logprobs(streams.calm(release.client))

        def workers_run_the_first_code():
            workers = release.pods("prefill", "decode")
            mapped = [Path(each.path) for pod in workers for each in pod.process().memory_maps()]
            return sum(first_source in path.parents for path in mapped) == len(workers)

        def status_without_a_key():
            stranger = Client(0)
            stranger.url = release.client.url
            return stranger.request("/v1/models")[0]

        release.helm("install", "kvrelay", FIRST_CHART, values=values())
        release.connect()
        assert workers_run_the_first_code() == bool(first_source)
        with release.under_load() as answers:
            old = settled("chart 0.1.0")

            # The changelog's steps, which make revisions 2 to 5.
            upgrade("secrets.apiKeys.required=false,secrets.clusterTls.step=1")
            assert settled("step 1") == old
            release.client.access["api_key"] = release.generated_key()

            [gateway] = release.pods("gateway")
            finish = release.stream_that_outlasts(gateway)
            upgrade("secrets.apiKeys.required=true,secrets.clusterTls.step=2")
            release.wait(lambda: gateway.deleted)
            with pytest.raises(FailedError, match=f"{gateway.name} is still finishing"):
                upgrade("secrets.clusterTls.step=3")
            finish()
            assert settled("step 2") == old

            for step in (3, 0):
                upgrade(f"secrets.clusterTls.step={step}")
                assert settled(f"step {step}") == old
            assert not workers_run_the_first_code()
            assert status_without_a_key() == 401
            for pod in release.node.live():
                assert "KVRELAY_CLUSTER_CERT" in pod.process().environ()
            assert "Succeeded" in release.helm("test", "kvrelay")

            upgrade("model.revision=next")
            new = settled("new weights")
            assert new != old

            for revision in (5, 4, 3, 2, 1):  # The earlier weights, then each step in reverse.
                release.helm("rollback", "kvrelay", revision, *WAIT)
                assert settled(f"back to revision {revision}") == old

        served = list(map(tokens_and_logprobs, answers))
        print(f"{served.count(old)} streams on the old weights, {served.count(new)} on the new")
        assert served.count(old) + served.count(new) == len(served)
        assert new in served
        assert workers_run_the_first_code() == bool(first_source)
        assert status_without_a_key() == 200


def test_a_change_of_weights_fails_no_request_and_an_empty_pool_leaves(tiny_model, plane, tmp_path):
    newer = models.save(models.random_model(seed=1).bfloat16(), tmp_path / "newer")
    given = values()
    given["workers"]["drainSeconds"] = 0  # Every running stream outlasts it.
    given["pools"] = {role: {"role": role} for role in ("prefill", "decode")}
    with running(plane, "weights", tmp_path, {"main": tiny_model, "next": newer}) as release:
        release.helm("install", "kvrelay", CHART, values=given)
        release.connect(api_key=release.generated_key())
        before = streams.calm(release.client)
        [gateway] = release.pods("gateway")
        metrics = partial(gateway.get, {"scheme": "HTTP", "port": "http", "path": "/metrics"})
        assert "kvrelay_split 1" in metrics()
        with release.under_load(callers=4) as answers:
            # Decode goes first, so for a while the only prefill worker has the old weights.
            given["pools"]["decode"]["args"] = ["--revision", "next"]
            release.helm("upgrade", "kvrelay", CHART, values=given)
            release.wait_for_rollout()
            assert "kvrelay_split 0" in metrics()
            given["pools"]["prefill"]["args"] = ["--revision", "next"]
            release.helm("upgrade", "kvrelay", CHART, values=given)
            release.wait_for_rollout()
        after = streams.calm(release.client)
        print(
            f"{answers.count(before)} streams on the old weights, {answers.count(after)} on the new"
        )
        assert before != after
        assert all(answer in (before, after) for answer in answers)

        release.helm(
            "upgrade", "kvrelay", CHART, "--reuse-values", "--set=pools.prefill.replicas=0"
        )
        release.wait(lambda: [worker["role"] for worker in release.client.workers()] == ["decode"])
        assert 'kvrelay_workers{role="prefill",state="ready"} 0' in metrics()
        assert streams.calm(release.client) == after
