import pytest

from kvrelay.runtime.errors import StartupError
from kvrelay.worker.settings import WorkerSettings
from kvrelay_cli import devices

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("gpus", "asked", "dealt"),
    [
        (1, ["cuda 1", "cuda 1"], ["cuda:0 2", "cuda:0 2"]),
        (2, ["cuda 1", "cpu 1", "cuda 1", "cpu 2"], ["cuda:0 1", "2", "cuda:1 1", "2"]),
        (4, ["cuda 2", "cuda:1 1", "cuda 1"], ["cuda:2 1", "cuda:1 1", "cuda:0 1"]),
        (2, ["cuda 2", "cuda 1"], ["cuda:0 2", "cuda:0 2"]),
    ],
)
def test_workers_get_the_least_used_gpus_and_know_how_many_share(monkeypatch, gpus, asked, dealt):
    monkeypatch.setattr(devices, "_gpus", lambda: gpus)
    workers = [WorkerSettings(device=d, tensor_parallel=int(n)) for d, n in map(str.split, asked)]
    places = devices.assign_devices(workers)
    assert [" ".join([*place.arguments[1:], str(place.sharers)]) for place in places] == dealt


def test_workers_cannot_share_a_rendezvous():
    with pytest.raises(StartupError, match="--dist-port is 9000 for 2 workers"):
        devices.assign_devices([WorkerSettings(tensor_parallel=2, dist_port=9000)] * 2)
