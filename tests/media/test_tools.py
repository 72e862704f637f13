"""The client and the commands, with a model that takes images and with an encode worker."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvrelay.client import Client, InvalidRequestError
from kvrelay.media.limits import MAX_FILE_BYTES
from kvrelay_cli.main import main
from tests.support import pictures
from tests.support.cluster import up, wait_until
from tests.support.fleet import Fleet
from tests.support.pictures import data_url, filmed, noise, saved

PICTURE = saved(noise(50, 37))
FRAMES = [saved(noise(40, 24, seed)) for seed in range(4)]
FILM = filmed([noise(48, 32, seed) for seed in range(20)])
QUESTION = {"type": "text", "text": "What?"}


@pytest.fixture(scope="module")
def cluster(checkpoint):
    with Fleet(checkpoint("qwen3-vl")) as fleet:
        fleet.start(encode=1)
        yield fleet


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my photo.png").write_bytes(PICTURE)
    Path("film.mp4").write_bytes(FILM)
    Path("notes.txt").write_text("no picture")


def run(command, lines=None):
    result = CliRunner().invoke(main, command, lines, catch_exceptions=False)
    return result.exit_code, result.output


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("ours", "over_http"),
    [
        ({"type": "image", "image": PICTURE}, PICTURE),
        ({"type": "image", "image": bytearray(PICTURE)}, PICTURE),
        (pictures.part(PICTURE), PICTURE),
        ({"type": "video", "video": FILM}, pictures.video_part(FILM)),
        (pictures.video_part(FILM), pictures.video_part(FILM)),
        ({"type": "video", "video": FRAMES}, FRAMES),
        ({"type": "video", "video": FRAMES, "fps": 0.5}, pictures.part(FRAMES, fps=0.5)),
        ({"type": "video", "video": FILM, "fps": 10}, pictures.video_part(FILM) | {"fps": 10}),
    ],
    ids=["bytes", "bytearray", "image_url", "video", "video_url", "frames", "fps", "its fps"],
)
def test_the_client_gets_the_bits_that_http_does(cluster, ours, over_http):
    [expected] = pictures.ask(cluster.client, over_http, QUESTION)["choices"]
    with Client(cluster.client.grpc_address) as client:
        asked = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
        [choice] = client.chat([user(ours, QUESTION)], **asked).result().choices
    logprobs = [each["logprob"] for each in expected["logprobs"]["content"]]
    assert [each.logprob for each in choice.logprobs] == pytest.approx(logprobs, abs=1e-6)


def test_the_client_names_the_part_that_is_wrong(cluster):
    with Client(cluster.client.grpc_address) as client:
        for part, message in [
            ({"type": "image", "image": "photo.png"}, "content.1 has neither .*read_bytes"),
            ({"type": "image_url", "image_url": {"url": "https://a.test"}}, "opens no path or URL"),
            ({"type": "image_url", "image_url": "data:,???"}, "content.1 .* not valid base64"),
            ({"type": "video", "video": [PICTURE, None]}, "frame 1 of messages.0.content.1"),
            ({"type": "input_audio"}, "content.1 is not text, an image or a video"),
            (PICTURE, "content.1 is not text, an image or a video"),
            ({"type": "image", "image": b"no picture"}, "content.1"),
            ({"type": "image", "image": PICTURE, "detail": "fine"}, "detail is 'fine'"),
            (pictures.part(PICTURE, detail="fine"), "detail is 'fine'"),
            ({"type": "video", "video": FRAMES, "fps": "2"}, "messages cannot be sent"),
        ]:
            with pytest.raises(InvalidRequestError, match=message):
                client.chat([user(QUESTION, part)]).result()


@pytest.mark.usefixtures("folder")
def test_chat_attaches_files_to_the_next_message(cluster, monkeypatch):
    sent, chat = [], Client.chat
    monkeypatch.setattr(Client, "chat", lambda s, m, **o: sent.append(m) or chat(s, m, **o))
    lines = [
        "first",
        "/video film.mp4",
        *(f"/image {name}" for name in ("my photo.png", "'my photo.png' ", r"my\ photo.png")),
        "second",
        "/image my photo.png",
        "/reset",
        "image of what?",
    ]
    command = f"chat --address {cluster.client.grpc_address} --max-tokens 1 --image 'my photo.png'"
    assert run(command, "\n".join(lines))[0] == 0
    asked = [
        [[part[part["type"]] for part in each["content"]] for each in messages[::2]]
        for messages in sent
    ]
    first, second = [PICTURE, "first"], [FILM, *3 * [PICTURE], "second"]
    assert asked == [[first], [first, second], [["image of what?"]]]


@pytest.mark.usefixtures("folder")
def test_chat_says_what_is_wrong_with_a_file(cluster):
    Path("empty.png").touch()
    with open("huge.mp4", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    for flags, lines, message in [
        ("--image absent.png", "hi", "cannot read the image absent.png: No such file"),
        ("--video huge.mp4", "hi", "the video huge.mp4 is larger than the limit of 48 MiB"),
        ("--image notes.txt", "hi", "messages.0.content.0"),
        ("--video film.mp4", "", "no message came after it"),
        ("", "/image empty.png", "the image empty.png is empty"),
        ("", "/image .", "Is a directory"),
        ("", "/video", "no video is named"),
    ]:
        code, output = run(f"chat --address {cluster.client.grpc_address} {flags}", lines)
        assert (code, message in output) == (1, True), output


@pytest.mark.usefixtures("folder")
def test_at_a_terminal_a_bad_file_does_not_end_the_chat(cluster, monkeypatch, capsys):
    lines = iter(["/image absent.png", "/image notes.txt", "first", "second"])
    monkeypatch.setattr("kvrelay_cli.chat._lines", lambda: lines)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    address = cluster.client.grpc_address
    main(["chat", "--address", address, "--max-tokens", "1"], standalone_mode=False)
    errors = capsys.readouterr().err
    assert "cannot read the image absent.png" in errors
    assert errors.count(address) == errors.count("files are dropped") == 1


@pytest.mark.thorough
@pytest.mark.usefixtures("folder")
def test_a_batch_line_may_be_as_large_as_the_gateway_allows(cluster):
    padded = PICTURE + bytes(MAX_FILE_BYTES - (1 << 20))  # A decoder ignores what follows the end.
    body = pictures.chat({"type": "image_url", "image_url": {"url": data_url(padded)}}, "What?")
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    Path("in.jsonl").write_text(json.dumps(line))
    assert run(f"batch -i in.jsonl -o out.jsonl --url {cluster.client.url}")[0] == 0
    assert json.loads(Path("out.jsonl").read_text())["error"] is None


def test_status_and_doctor_take_an_encode_worker_for_part_of_the_same_model(cluster):
    pictures.ask(cluster.client, noise(30, 30, 7))
    _, output = run(f"status --url {cluster.client.url}")
    heading, *rows = (line.split() for line in output.splitlines())
    [row] = (each for each in rows if each[:3] == ["encode0", "encode", "ready"])
    assert int(row[heading.index("media_encoded")]) > 0
    assert not re.search("kinds|differ", output)
    code, output = run(f"doctor --cluster-only --url {cluster.client.url}")
    assert (code, "warn" in output) == (0, False), output
    assert re.search(r"ok +images +each takes up to 4,096 tokens, .* on encode0", output)


def other_tower(workers):
    workers["encode0"]["fingerprint"]["tower"] = "abc"


def no_tower(workers):
    del workers["prefill0"]["fingerprint"]["tower"]
    workers["prefill0"] |= {"max_image_tokens": 0, "system_fingerprint": "fp_text"}


def other_numerics(workers):
    changes = {"id": "encode1", "numerics_id": "gpu", "system_fingerprint": "fp_gpu"}
    workers["encode1"] = workers["encode0"] | changes


@pytest.mark.parametrize(
    ("change", "finding", "shown"),
    [
        (
            other_tower,
            "FAIL +images +encode0 cannot encode",
            r"differ in tower \(abc against \w+\)",
        ),
        (no_tower, "FAIL +images .*no vision tower on prefill0", r"\(prefill0\) has tower none"),
        (other_numerics, "warn +images .*embeddings differ", r"\(encode1\) has numerics gpu"),
        (lambda workers: workers.pop("encode0"), "ok +images .*that compute prompts", "decode0"),
    ],
)
def test_workers_that_do_not_fit_each_other(cluster, monkeypatch, change, finding, shown):
    status = cluster.client.request("/status")[1]
    change(workers := {each["id"]: each for each in status["workers"]})
    status["workers"] = list(workers.values())
    for module in ("status", "doctor.command"):
        monkeypatch.setattr(f"kvrelay_cli.{module}.ask_gateway", lambda _: copy.deepcopy(status))
    assert re.search(finding, run(f"doctor --cluster-only --url {cluster.client.url}")[1])
    assert re.search(shown, run("status")[1])


def test_an_encode_worker_can_be_cordoned_but_keeps_its_role(cluster):
    url = f"--url {cluster.client.url}"
    for flags in ("", "--force"):
        code, output = run(f"role encode0 prefill {url} {flags}")
        assert (code, "keeps its role" in output) == (1, True), output
    assert run(f"role prefill0 encode {url}")[0] == 2

    assert run(f"cordon encode0 {url}")[0] == 0
    cluster.wait_for("encode0", "draining")
    wait_until(lambda: "encode0" not in run(f"doctor --cluster-only {url}")[1].split("images")[1])
    pictures.ask(cluster.client, noise(30, 30, 8))
    assert cluster.status("prefill0")["media_encoded"] == 1
    assert run(f"uncordon encode0 {url}")[0] == 0
    cluster.wait_for("encode0", "ready")


def test_doctor_says_what_a_model_takes(checkpoint, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay_cli.doctor.command.ask_gateway", lambda settings: None)
    qwen = checkpoint("qwen3-vl")
    shutil.copytree(qwen, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    for flags, finding in [
        (qwen, r"ok +vision +images and video are served, by a tower with \d\.\d MiB"),
        (checkpoint("gemma3"), "ok +vision +images but no video are served"),
        (f"{qwen} --max-image-tokens 0", "skip +vision .*--max-image-tokens is 0"),
        (tmp_path / "bare", "warn +vision .*lacks its tower or its image processor"),
        (tiny_model, "skip +vision +.* takes only text"),
    ]:
        code, output = run(f"doctor --transport grpc --http-port 0 --grpc-port 0 --model {flags}")
        assert (code, bool(re.search(finding, output))) == (0, True), output


@pytest.mark.thorough
def test_up_runs_an_encode_worker(checkpoint):
    with up(checkpoint("qwen3-vl"), encode=1) as client:
        pictures.ask(client, PICTURE, "What?")
        encoded = {worker["id"]: worker["media_encoded"] for worker in client.workers()}
    assert encoded == {"encode-0": 1, "prefill-0": 0, "decode-0": 0}
    assert client.process.popen.returncode == 0
