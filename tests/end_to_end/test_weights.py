"""New weights on a running cluster."""

import json
import math
import shutil
import signal

import pytest
import torch
from transformers import AutoTokenizer

from kvrelay.client import Client
from tests.support import models
from tests.support.adapters import adapt
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.quick_cases import each_layout
from tests.support.streams import calm, disturbed, in_background


def trained(seed, **sizes):
    model = models.random_model(**sizes).bfloat16()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    models.save(trained(1), folder / "1")
    (saved := trained(2).float()).config.use_cache = False  # As a trainer leaves it.
    saved.save_pretrained(folder / "2")
    models.save(trained(2), folder / "2 in bf16")
    adapt(models.random_model(), folder / "adapter")
    return folder


@pytest.fixture(scope="module")
def expected(tiny_model, root):
    """From a worker that was started on each, and then with the adapter on the last."""
    answers = []
    for model in (tiny_model, root / "1", root / "2 in bf16"):
        with Fleet(model) as fleet:
            client = fleet.start(0, 1, gateway_flags=f"--lora-modules tuned={root}/adapter")
            answers.append(calm(client))
            tuned = calm(client, model="tuned")
    assert len(set(map(str, [*answers, tuned]))) == 4
    return [*answers, tuned]


def update(client, path, version=None, **more):
    body = {"model_path": str(path), "weight_version": version} | more
    return client.request("/update_weights_from_disk", body)


def start(fleet, root, prefill=1, decode=1, layout="", gateway_flags=""):
    flag = f"--weights-root {root}"
    flags = {"prefill_flags": flag, "decode_flags": f"{flag} {layout}"}
    return fleet.start(prefill, decode, gateway_flags=gateway_flags, **flags)


@each_layout
def test_every_worker_then_answers_as_one_that_started_on_them(fleet, root, expected, layout):
    client = start(fleet, root, layout=layout, gateway_flags=f"--lora-modules tuned={root}/adapter")
    other = fleet.add_gateway("other")
    at_start = fleet["gateway"].output()  # It warns of a worker that takes 20 s to load.
    assert calm(client) == expected[0] != calm(client, model="tuned")
    assert "weight_version" not in client.complete([1], max_tokens=1)
    for version in (1, 2):
        assert update(client, root / str(version), version)[1]["weight_version"] == str(version)
        assert {each["weight_version"] for each in other.workers()} == {str(version)}
        assert calm(other) == expected[version]
    assert calm(client, model="tuned") == expected[3]
    assert client.complete([1, 2], max_tokens=2)["weight_version"] == "2"
    with Client(client.grpc_address) as grpc:
        assert grpc.generate([1, 2], max_tokens=2).result().weight_version == "2"
    assert client.total("prompt_tokens_computed", "decode") == 0
    since = fleet["gateway"].output().removeprefix(at_start)
    assert not any(word in since for word in ("WARNING", "ERROR"))


def test_what_was_retained_for_the_old_weights_takes_no_room_from_the_new(fleet, root):
    client = start(fleet, root, prefill=0)

    def cached(token, **fields):
        usage = client.complete([token] * 449, max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for token in range(10, 14):  # Each takes 28 of the pool's 256 blocks.
        cached(token, prompt_cache_retention="24h")
    assert update(client, "1")[0] == 200
    assert [cached(token) for token in [*range(20, 28)] * 2] == [0] * 8 + [448] * 8


def test_a_stream_ends_on_the_old_weights_through_a_failover_while_new_requests_wait(
    fleet, root, expected
):
    client, other = start(fleet, root, decode=2), fleet.add_gateway("other")
    begun = []

    def update_and_kill():
        begun.append(in_background(update, client, "1", "one"))
        wait_until(lambda: other.request("/status")[1]["weight_version"] == "one")
        begun.append(in_background(calm, client))
        assert "an earlier update is still waiting" in str(update(other, "2"))
        fleet.busy("decode").signal(signal.SIGKILL)
        assert client.is_ready()
        assert not any(each.done() for each in begun)

    assert disturbed(other, update_and_kill) == expected[0]
    assert (begun[0].result()[0], begun[1].result()) == (200, expected[1])


def test_a_worker_or_gateway_that_joins_later_takes_them(fleet, root, expected):
    client = start(fleet, root)
    assert update(client, "1", "one")[0] == 200
    for name in ("decode0", "gateway"):
        fleet[name].signal(signal.SIGKILL)
        fleet[name].exit_code()
    for name in ("decode0", "gateway"):
        fleet[name].start()
    wait_until(client.is_ready)
    assert calm(client) == expected[1]


def test_so_does_one_that_spells_the_same_model_otherwise(fleet, root, tiny_model):
    client = start(fleet, root, prefill=0)
    assert update(client, "1", "one")[0] == 200
    fleet.add_worker("decode1", f"--weights-root {root} --model {tiny_model}/")
    other = fleet.add_gateway("other")
    wait_until(lambda: [each["weight_version"] for each in other.workers()] == ["one"] * 2)


def test_a_worker_that_cannot_load_them_serves_nothing_until_it_can(
    fleet, root, expected, tmp_path
):
    client = start(fleet, tmp_path, prefill=0)
    assert update(client, shutil.copytree(root / "1", tmp_path / "step"))[0] == 200
    shutil.copy(root / "2/model.safetensors", tmp_path / "step")
    fleet["decode0"].signal(signal.SIGKILL)
    fleet["decode0"].exit_code()
    fleet["decode0"].start()
    assert "have changed" in wait_until(lambda: fleet.status("decode0").get("weights_error"))
    assert not client.is_ready()
    assert update(client, "step")[0] == 200
    assert calm(client) == expected[2]


@pytest.mark.parametrize("flags", ["", "--update-drain-seconds 1"])
def test_running_requests_are_aborted_for_it_if_asked_or_overdue(fleet, root, expected, flags):
    client = start(fleet, root, prefill=0, gateway_flags=flags)

    def abort_for_update():
        in_background(update, client, "1", "one", abort_all_requests=not flags)
        wait_until(lambda: fleet.status("decode0")["running"] == 0)

    with pytest.raises(AssertionError, match="aborted for new weights"):
        disturbed(client, abort_for_update)
    assert calm(client) == expected[1]


def test_a_checkpoint_whose_ids_mean_other_tokens_is_refused(fleet, root, expected, tmp_path):
    models.save_tokenizer(shutil.copytree(root / "1", tmp_path / "extended"), words=["<think>"])
    padded = AutoTokenizer.from_pretrained(shutil.copytree(root / "1", tmp_path / "padded"))
    padded.add_special_tokens({"pad_token": "<pad>"})
    padded.save_pretrained(tmp_path / "padded")
    client = start(fleet, tmp_path, prefill=0)
    for _ in range(2):
        status, body = update(client, "extended")
        assert status == 400
        assert "its token 259 is '<think>', not None" in body["error"]["message"]
    assert update(client, "padded")[0] == 200
    assert calm(client) == expected[1]


@pytest.mark.thorough
def test_an_update_needs_no_file_of_the_first_checkpoint(root, expected, tiny_model, tmp_path):
    shutil.copytree(root / "1", tmp_path / "1")
    models.save_tokenizer(shutil.copytree(root / "1", tmp_path / "extended"), words=["<think>"])
    with Fleet(shutil.copytree(tiny_model, tmp_path / "first")) as fleet:
        client = start(fleet, tmp_path, prefill=0)
        shutil.rmtree(tmp_path / "first")  # As a trainer does, which keeps only its latest.
        assert "its token 259 is '<think>'" in update(client, "extended")[1]["error"]["message"]
        assert update(client, "1")[0] == 200
        assert calm(client) == expected[1]


def test_an_update_merges_no_other_adapter_than_the_first(root, tiny_model, tmp_path):
    merged = shutil.copytree(root / "adapter", tmp_path / "adapter")
    with Fleet(tiny_model) as fleet:
        client = start(fleet, root, prefill=0, layout=f"--lora {merged}")
        adapt(models.random_model(), merged, seed=1)
        status, refusal = update(client, "1")
        assert status == 400
        assert "--lora's files have changed" in refusal["error"]["message"]
        shutil.copytree(root / "adapter", merged, dirs_exist_ok=True, copy_function=shutil.copy)
        assert update(client, "1")[0] == 200


@pytest.mark.thorough
def test_a_bad_checkpoint_leaves_the_old_one_serving(fleet, root, expected, tmp_path):
    (broken := trained(1)).model.layers[1].mlp.up_proj.weight.data[-1, 0] = math.nan
    broken.save_pretrained(tmp_path / "nan")
    broken.model.layers[1].mlp.up_proj.weight.data[-1, 0] = -1e30
    broken.save_pretrained(tmp_path / "diverged")
    trained(1, intermediate_size=50).save_pretrained(tmp_path / "narrow")
    for name in ("cut", "retuned", "linked", "relabelled"):
        shutil.copytree(root / "1", tmp_path / name)
    (file := tmp_path / "cut/model.safetensors").write_bytes(file.read_bytes()[:-9])
    config = json.loads((root / "1/config.json").read_text())
    (tmp_path / "retuned/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    shutil.copy(tmp_path / "narrow/model.safetensors", tmp_path / "relabelled")
    (file := tmp_path / "linked/model.safetensors").unlink()
    file.symlink_to(root / "1/model.safetensors")
    client = start(fleet, tmp_path, layout="--tensor-parallel 2")
    for path, message in {
        "nan": "up_proj.weight has numbers that are not finite",
        "diverged": "beyond ±65504",
        "narrow": "intermediate_size is 50, but the served model's is 100",
        "relabelled": "the config calls for",
        "cut": "cannot read the weights shard",
        "retuned": "rms_norm_eps is 0.1",
        "missing": "not a folder",
        **dict.fromkeys([root / "1", "..", "linked"], "outside --weights-root"),
    }.items():
        status, body = update(client, path)
        assert (status, message in body["error"]["message"]) == (400, True), body
    assert calm(client) == expected[0]
    assert update(client, shutil.copytree(root / "1", tmp_path / "good"))[0] == 200
    assert calm(client) == expected[1]
