"""A model's files that cannot be read, or fetched by the real client from a hub on loopback."""

import json
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from kvrelay.loader.checkpoint import Checkpoint, open_checkpoint, read_json
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models
from tests.support.hub import COMMIT, FILES, ON_HUB, WEIGHTS, environment, serving_hub


@pytest.fixture(scope="module")
def hub():
    with serving_hub() as url:
        yield url


def test_a_lagging_mirror_gives_the_commit_it_holds_and_that_opens_without_it(hub, tmp_path):
    opening = (
        "import kvrelay.loader.checkpoint as c; print(c.open_checkpoint('acme/mirrored').folder)"
    )
    folder = tmp_path / "hub/models--acme--mirrored/snapshots" / COMMIT
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for endpoint, offline in (hub, "0"), (hub, "1"), (down, "0"):
            variables = environment(endpoint, tmp_path, offline)
            said = subprocess.check_output([sys.executable, "-c", opening], env=variables)
            assert said.decode().strip() == str(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES


def test_the_weights_that_are_fetched_are_those_that_the_index_names(hub, tmp_path):
    fetch = "import kvrelay.loader.checkpoint as c; c.open_checkpoint('acme/open').fetch_weights()"
    subprocess.check_call([sys.executable, "-c", fetch], env=environment(hub, tmp_path))
    folder = tmp_path / "hub/models--acme--open/snapshots" / COMMIT
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES | WEIGHTS


@pytest.mark.thorough
def test_doctor_reads_only_the_headers_of_the_weights(hub, tmp_path, tiny_model):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    doctor = [sys.executable, "-c", "from kvrelay_cli.main import main; main()", "doctor"]
    with mock.patch.dict(ON_HUB, files, clear=True):
        flags = f"--model acme/open --transport grpc --http-port 0 --grpc-port 0 --url {hub}"
        result = subprocess.run(
            doctor + flags.split(), env=environment(hub, tmp_path), capture_output=True, text=True
        )
    assert "llama is served, with 0.3 MiB of weights" in result.stdout
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_model_that_also_sees_has_its_head_outside_and_its_end_token_inside(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}, "eos_token_id": None}
    assert Checkpoint(tmp_path, config).generation_config()["eos_token_id"] == 7
    classifier = config | {"architectures": ["Qwen3_5ForSequenceClassification"]}
    with pytest.raises(StartupError, match="not a decoder that generates text"):
        Checkpoint(tmp_path, classifier).refuse_other_heads()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("arguments", "offline", "said"),
    [
        ("acme/opne", "0", "neither a folder nor a model on the hub: check its spelling"),
        ("models/acme/open", "0", "neither a folder nor a model on the hub"),
        ("acme/gated", "0", "is gated: ask for access at {hub}/acme/gated, then set HF_TOKEN"),
        ("acme/open --revision v9", "0", "has no revision 'v9'"),
        ("acme/open", "0", "cannot be saved in {cache} (File too large): set HF_HUB_CACHE"),
        ("acme/open", "1", "nor fully downloaded, and HF_HUB_OFFLINE is set"),
        ("acme/busy", "0", "cannot be downloaded from {hub}: Server error '503"),
    ],
)
def test_a_failed_download_is_one_line_with_its_cause(hub, tmp_path, arguments, offline, said):
    on_a_small_disk = ["sh", "-c", 'ulimit -f 1024 && exec "$@"', "sh"]
    up = [sys.executable, "-c", "from kvrelay_cli.main import main; main()", "up"]
    result = subprocess.run(
        [*on_a_small_disk, *up, *f"--http-port 0 --grpc-port 0 --model {arguments}".split()],
        env=environment(hub, tmp_path, offline),
        capture_output=True,
        text=True,
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"Error: --model is {arguments.split()[0]!r}, which")
    assert said.format(hub=hub, cache=tmp_path / "hub") in line


@pytest.mark.parametrize("text", ["", '{"a": 1,}', '// Ours\n{"a": 1}'])
def test_broken_json_is_called_that(tmp_path, text):
    (path := tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=r"config\.json: it is not valid JSON .*line 1"):
        read_json(path)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_text(tmp_path, kind):
    """DeepSeek's distilled models are published so. It fails on transformers before 5.22."""
    models.save_tokenizer(tmp_path)
    models.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    tokenizer, text = Tokenizer(open_checkpoint(str(tmp_path))), "How are you,\n Zoë?"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert (bytes(ids), b"".join(map(tokenizer.bytes_of, ids))) == (text.encode(), text.encode())
    assert tokenizer.decode(ids) == text


def test_no_transformers_that_garbles_such_a_tokenizer_is_allowed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert not list(allowed["transformers"].filter(["5.4.0", "5.17.0", "5.21.1"]))
