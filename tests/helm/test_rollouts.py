"""Long rollouts under load, on the stand-in node.

With FIRST_SOURCE set to a checkout of version 0.1.0, the first chart's pods run that code.
"""

import os
from functools import partial
from pathlib import Path

import pytest

from tests.helm.chart import CHART, FIRST_CHART, FailedError
from tests.helm.release import running, values
from tests.support import models, streams
from tests.support.cluster import Client

pytestmark = pytest.mark.thorough


def first_image():
    if not (source := os.environ.get("FIRST_SOURCE")):
        return {"KVRELAY_TRUSTED_NETWORK": "true"}  # Version 0.1.0 trusted any network.
    folders = [Path(source, name) for name in ("cli", "common", "kernels", "proto")]
    return {"PYTHONPATH": ":".join(map(str, [*folders, *Path(source).glob("services/*")]))}


def tokens_and_logprobs(transcript):
    """Leaves out text offsets, which version 0.1.0 counted differently."""
    return {
        choice: [(ids, text, logprobs["top_logprobs"]) for ids, text, logprobs, _ in pieces]
        for choice, pieces in transcript.items()
    }


def test_the_steps_to_a_key_and_certificates_fail_no_request(tiny_model, plane, tmp_path):
    images = {"kvrelay:first": first_image()}
    with running(plane, "steps", tmp_path, {"main": tiny_model}, images) as release:

        def upgrade(*settings):
            flags = [f"--set={setting}" for setting in settings]
            release.helm("upgrade", "kvrelay", CHART, "--reset-then-reuse-values", *flags)

        release.helm("install", "kvrelay", FIRST_CHART, "--set=image.tag=first", values=values())
        release.connect()
        expected = streams.calm(release.client)
        with release.under_load() as answers:
            first = "secrets.apiKeys.required=false", "secrets.clusterTls.step=1"
            upgrade("image.tag=second", *first)
            release.wait_for_rollout()
            release.client.access["api_key"] = release.generated_key()

            [gateway] = release.pods("gateway")
            finish = release.stream_that_outlasts(gateway)
            upgrade("secrets.apiKeys.required=true", "secrets.clusterTls.step=2")
            release.wait(lambda: gateway.deleted)
            with pytest.raises(FailedError, match=f"{gateway.name} is still finishing"):
                upgrade("secrets.clusterTls.step=3")
            finish()
            release.wait_for_rollout()

            for step in (3, 0):
                upgrade(f"secrets.clusterTls.step={step}")
                release.wait_for_rollout()
        print(f"{len(answers)} streams, while {len(release.node.pods)} pods ran")
        assert all(tokens_and_logprobs(each) == tokens_and_logprobs(expected) for each in answers)

        stranger = Client(0)
        stranger.url = release.client.url
        assert stranger.request("/v1/models")[0] == 401
        for pod in release.node.live():
            assert "KVRELAY_CLUSTER_CERT" in pod.process().environ()
        assert "Succeeded" in release.helm("test", "kvrelay")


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
