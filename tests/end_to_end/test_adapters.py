"""Adapters by name, on running clusters."""

import itertools
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.engine.memory_profile import FACTORS_SHARE
from kvrelay_cli.services import SERVICES
from kvrelay_gateway.cluster.adapter_files import describe_adapter
from tests.support import models
from tests.support.adapters import adapt
from tests.support.cluster import wait_until
from tests.support.engines import prompt_of
from tests.support.quick_cases import each_layout
from tests.support.streams import calm, disturbed

OPTIONS = {"max_tokens": 12, "logprobs": 1, "ignore_eos": True}
PROMPT = prompt_of(80)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abcde"):
        adapt(models.random_model(), folder / name, seed)
    adapt(models.random_model(intermediate_size=50), folder / "unfit")
    return folder


@pytest.fixture
def root(made, tmp_path):
    return shutil.copytree(made, tmp_path / "root")


def load(client, name, path):
    return client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})


def names(client):
    return [each["id"] for each in client.request("/v1/models")[1]["data"]][1:]


def answer(client, model, **options):
    return client.choice(PROMPT, model=model, **OPTIONS | options)


def test_the_cluster_holds_the_set_and_a_reloaded_name_reuses_no_kv(fleet, root):
    flags = f"--weights-root {root} --lora-modules a={root}/a b={root}/b"
    first, second = fleet.start(gateway_flags=flags), fleet.add_gateway("second")
    base, a, b = (answer(first, name) for name in (None, "a", "b"))
    assert len({str(each) for each in (base, a, b)}) == 3
    assert (names(second), answer(second, "a")) == (["a", "b"], a)
    of_a = first.complete(PROMPT, model="a", **OPTIONS)
    assert (of_a["model"], of_a["usage"]["prompt_tokens_details"]) == ("a", {"cached_tokens": 64})

    assert load(first, "a", "c")[0] == 200
    again = second.complete(PROMPT, model="a", **OPTIONS)
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    assert again["choices"][0] not in (base, a, b)
    assert again["system_fingerprint"] != of_a["system_fingerprint"]

    assert second.request("/v1/unload_lora_adapter", {"lora_name": "b"})[0] == 200
    assert first.request("/v1/completions", {"prompt": [1], "model": "b"})[0] == 404
    for name in ("gateway", "second", "prefill0"):  # The decode worker alone remembers.
        fleet[name].signal(signal.SIGKILL)
        fleet[name].exit_code()
    for name in ("prefill0", "gateway"):
        fleet[name].start()
    wait_until(first.is_ready)
    assert (names(first), answer(first, "a"), answer(first, None)) == (
        ["a"],
        again["choices"][0],
        base,
    )


def test_a_stream_ends_on_its_own_version_though_its_files_and_its_worker_are_gone(fleet, root):
    client = fleet.start(decode=2, gateway_flags=f"--weights-root {root}")
    assert load(client, "tuned", root / "a")[0] == 200
    expected = calm(client, model="tuned")

    def overwrite_and_kill():
        shutil.copytree(root / "b", root / "a", dirs_exist_ok=True)
        assert load(client, "tuned", root / "a")[0] == 200
        fleet.busy("decode").signal(signal.SIGKILL)

    assert disturbed(client, overwrite_and_kill, model="tuned") == expected
    assert calm(client, model="tuned") != expected


@pytest.mark.thorough
@pytest.mark.parametrize(("gib", "status"), [(4, 200), (0, 400)])
def test_an_adapter_outlasts_its_files_if_there_is_room_for_a_copy(fleet, root, gib, status):
    client = fleet.start(0, 1, gateway_flags=f"--weights-root {root} --adapter-copies-gib {gib}")
    assert load(client, "a", root / "a")[0] == 200
    shutil.rmtree(root / "a")
    fleet["decode0"].signal(signal.SIGKILL)
    fleet.restart("decode0")
    asked = {"model": "a", "prompt": [5], "max_tokens": 1}
    got, body = client.request("/v1/completions", asked)
    assert got == status, body


@each_layout
def test_more_adapters_than_fit_take_turns_with_the_same_bits(fleet, root, layout):
    size = 2 * describe_adapter(root / "a").parameters
    small = f"--adapter-cache-gib {2.5 * size / FACTORS_SHARE / 2**30:.12f}"
    modules = " ".join(f"{name}={root / name}" for name in "abcde")
    fleet.add_worker("decode9")
    alone = fleet.add_gateway("alone", f"--lora-modules {modules}")
    expected = {name: answer(alone, name) for name in "abcde"}
    del fleet.addresses["decode9"]
    client = fleet.start(
        prefill_flags=small,
        decode_flags=f"{small} {layout}",
        gateway_flags=f"--lora-modules {modules}",
    )
    asked = list(itertools.islice(itertools.cycle("abcde"), 30))
    with ThreadPoolExecutor(10) as threads:
        answers = list(threads.map(lambda name: answer(client, name), asked))
    assert answers == [expected[name] for name in asked]
    client.wait_until_idle()
    assert {(w["adapters"], w["adapter_bytes"]) for w in client.workers()} == {(2, 2 * size)}


def test_a_worker_that_fails_to_install_one_fails_no_request_and_keeps_no_part(fleet, root):
    adapt(models.random_model(), root / "narrow", target_modules=["down_proj"])
    flags = f"--lora-modules a={root}/a narrow={root}/narrow"
    expected = [answer(sound := fleet.start(prefill=0, gateway_flags=flags), "a")]
    expected.append(answer(sound, "narrow"))
    fleet.addresses.clear()
    fleet.add_worker("decode1")
    fleet["decode1"].switch("adapter_out_of_memory").touch()
    client = fleet.add_gateway("second", flags)
    assert [answer(client, name) for name in ("a", "narrow")] == expected
    assert "OutOfMemoryError" in fleet["decode1"].output()
    fleet["decode1"].switch("log").write_text("")  # That traceback is no crash.


def test_requests_go_where_their_adapter_is(fleet, root):
    client = fleet.start(2, 2, gateway_flags=f"--lora-modules a={root}/a b={root}/b")
    for seed, name in enumerate("abbabaab"):
        client.choice(prompt_of(30, seed), model=name, **OPTIONS)
        client.wait_until_idle()
    assert client.total("adapters") == 4


def test_only_a_fitting_adapter_under_the_root_is_loaded(fleet, root, made):
    client = fleet.start(0, 1, gateway_flags=f"--weights-root {root} --served-model-name base")
    (root / "link").symlink_to(made / "a")
    shutil.copytree(root / "a", root / "linked")
    (tensors := root / "linked/adapter_model.safetensors").unlink()
    tensors.symlink_to(made / "a/adapter_model.safetensors")
    (root / "b/adapter_model.safetensors").write_bytes(b"cut short")
    assert load(client, "kept", "a")[0] == 200
    before = answer(client, "kept")
    for name, path, message in [
        *(
            ("kept", each, "outside --weights-root")
            for each in (made / "a", "../x", "link", "linked")
        ),
        ("kept", "nothing", "not a folder"),
        ("kept", ".", "has no adapter_model.safetensors"),
        ("kept", "b", "cannot read"),
        ("kept", "unfit", "but this model calls for floats of shape [4, 100]"),
        ("base", "a", "which is taken"),
        ("line\nbreak", "a", "printable"),
    ]:
        status, body = load(client, name, path)
        assert (status, message in body["error"]["message"]) == (400, True), body
    assert (names(client), answer(client, "kept")) == (["kept"], before)
    assert client.request("/v1/unload_lora_adapter", {"lora_name": "other"})[0] == 404
    status, body = load(fleet.add_gateway("rootless"), "new", root / "a")
    assert (status, "no --weights-root" in body["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "words",
    [
        "a=x b=y --http-port 1",
        "a=x,b=y",
        "a=x --http-port 1 --lora-modules b=y",
        "a=x --lora-modules=b=y",
    ],
)
def test_the_flag_takes_several_in_any_way(words):
    settings = SERVICES["gateway"].settings_from(["--lora-modules", *words.split()])
    assert settings.lora_modules == ("a=x", "b=y")
