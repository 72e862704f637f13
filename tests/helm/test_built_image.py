"""Builds the cpu image, and runs the chart's pods and the Compose file's services from it."""

import json
import os
import subprocess
import time
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.helm import compose
from tests.helm.builder import builder
from tests.helm.chart import CHART, ROOT, container, render
from tests.helm.control_plane import inside
from tests.helm.release import cache_models, running, values
from tests.support import streams
from tests.support.cluster import Client, wait_until
from tests.support.collector import Collector

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with builder(tmp_path_factory.mktemp("image")) as made:
        start = time.monotonic()
        made.build("cpu")
        print(f"The build took {time.monotonic() - start:.0f} s")
        yield made


@pytest.fixture(scope="module")
def image(built):
    mounted = built.mount("cpu")
    size = subprocess.check_output(
        ["du", "--summarize", "--block-size=MB", mounted.root], text=True
    )
    print(f"The image takes {size.split()[0]}")
    return mounted


def mapped_files(process):
    return {each.path for each in process.memory_maps()}


def test_nothing_of_the_build_or_its_host_is_left(built, image):
    for path in built.mounts():
        left = image.root / path.lstrip("/")  # Buildah leaves an empty mount point.
        assert not (left.is_file() and left.read_bytes()), path
    assert all(path.name.isdigit() for path in image.root.glob("mnt/*"))
    for folder in ("mnt/*", "tmp", "cache", "src", "wheels", "var/lib/apt/lists"):
        assert not list(image.root.glob(f"{folder}/*")), folder
    assert not (image.root / "usr/bin/gcc").exists()
    described = json.dumps(built.describe("cpu"))
    assert not any(str(path) in described for path in [ROOT, *built.mounts().values()])


def test_the_dist_target_gives_the_wheel_that_is_installed(built, image, tmp_path):
    built.build("dist", f"--output={tmp_path}")
    [wheel] = tmp_path.glob("*.whl")
    [installed] = image.root.glob("usr/local/lib/python*/site-packages")
    with zipfile.ZipFile(wheel) as files:
        [library] = (name for name in files.namelist() if name.endswith(".so"))
        assert files.read(library) == (installed / library).read_bytes()


def test_the_charts_pods_run_from_it(image, tiny_model, control_plane, tmp_path):
    images = {container(render(), "decode")["image"]: image}
    given = values()
    given["workers"]["args"] += ["--require-lane", "tcp"]
    with (
        inside(control_plane.namespace),
        running(control_plane, "built", tmp_path, {"main": tiny_model}, images) as release,
    ):
        release.helm("install", "kvrelay", CHART, values=given)
        release.connect(api_key=release.generated_key())
        before = release.client.total("kv_bytes_received")
        assert streams.cold(release.client) == streams.cold(release.client)
        assert release.client.total("kv_bytes_received") > before
        assert {worker["transport"] for worker in release.client.workers()} == {"ucx"}
        assert "Succeeded" in release.helm("test", "kvrelay")

        for pod in release.pods("prefill", "decode"):
            process = pod.process()
            assert process.environ()["PATH"] == image.env["PATH"]
            assert "PYTHONPATH" not in process.environ()
            mapped = mapped_files(process)
            [kernels] = (path for path in mapped if "kvrelay_kernels" in path)
            assert os.path.exists(image.root / kernels.lstrip("/"))
            # UCX has loaded its RDMA module, with the system's rdma-core.
            assert any("libuct_ib" in path for path in mapped)
            assert {Path(path).parts[2] for path in mapped if "libibverbs" in path} == {"lib"}

        pods = release.node.live()
        release.helm("uninstall", "kvrelay")
        # The node checks that each exits with 0.
        release.wait(lambda: all(pod.gone for pod in pods))


def test_the_compose_files_services_answer_and_send_spans(image, tiny_model, tmp_path):
    given = {"KVRELAY_API_KEY": "key", "KVRELAY_MODEL": "tests/tiny", "HF_HUB_OFFLINE": "1"}
    services = compose.services(**given)
    cache_models(tmp_path / "models", {"main": tiny_model})
    subprocess.run(["chown", "-R", image.user, tmp_path / "models/hub"], check=True)
    with Collector() as collector, compose.Engine(image, tmp_path) as engine:
        endpoint = urlsplit(collector.variables("grpc")["OTEL_EXPORTER_OTLP_ENDPOINT"])
        del services["jaeger"]
        engine.substitute("jaeger", 4317, (endpoint.hostname, endpoint.port))
        for name, service in services.items():
            engine.start(name, service)
        for each in engine.containers.values():
            wait_until(each.is_healthy, 300)

        client, stranger = Client(0, api_key="key"), Client(0)
        client.url = stranger.url = f"http://{engine.addresses['server']}:8000"
        with inside(engine.namespace):
            assert stranger.request("/v1/models")[0] == 401
            answer = client.complete(streams.PROMPT, max_tokens=9, min_tokens=9, return_timing=True)
        assert answer["usage"]["completion_tokens"] == 9
        awaited = "first_token", "prefill", "transfer", "decode"
        spans = collector.trace(answer["timing"]["trace_id"], *awaited)
        senders = [spans[name][0].service.removeprefix("kvrelay-") for name in awaited]
        assert senders == ["gateway", "prefill", "decode", "decode"]
        assert spans["transfer"][0].attributes["kvrelay.transport"] == "ucx"

        server = engine.containers["server"]
        assert server.exposed_ports() == {8000, 50051}  # The gateway's, which need the key.
        assert server.stop() == 0
