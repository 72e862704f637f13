"""What is read from the input, and what may happen to the output."""

import asyncio
import errno
import os
import resource
import tracemalloc

import pytest

from kvrelay.runtime.tasks import until
from kvrelay_cli.batch import input_file


async def test_a_bad_line_gets_an_error_and_spoils_no_other(files, fake, batch, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 1000)
    line, deep = files.line, "[" * 300 + "]" * 300
    bad = [
        ("[1]", None, "invalid_json_line", "it is [1], not a JSON object"),
        ('{"custom_id": ', None, "invalid_json_line", "not JSON"),
        ('{"custom_id": ', None, "invalid_json_line", "not JSON"),
        (line("caf\udce9"), None, "invalid_json_line", "character 19 is not UTF-8"),
        (line("x" * 2000), None, "line_too_long", "limit of 1000"),
        (line(7), None, "invalid_custom_id", "custom_id is 7"),
        (line("m").replace("POST", "GET"), "m", "invalid_method", 'method is "GET"'),
        (line("u", "/status"), "u", "invalid_url", 'url is "/status", and must be one of'),
        (line("b").replace("body", "data"), "b", "invalid_body", "body is missing"),
        (line("d", prompt=0).replace("0", deep), "d", "invalid_body", "nested"),
        (line("s", stream=True), "s", "invalid_stream", "stream is true"),
        (line("m"), None, "duplicate_custom_id", 'custom_id is "m", as on line 7'),
    ]
    files.write(*(each[0] for each in bad), line("a"), line("a"), line("z"))
    assert "Errors: 13" in await batch("--concurrency 1")
    for number, (_, custom_id, code, words) in enumerate(bad, 1):
        result = files.results()[number - 1]
        assert (result["custom_id"], result["response"]) == (custom_id, None)
        assert result["error"]["code"] == code
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert words in result["error"]["message"]
    assert "15 of 15 lines, 15 from earlier runs. Errors: 13" in await batch()
    assert len({result["id"] for result in files.results()}) == len(files.results()) == 15
    assert files.answered() == fake.prompts() == ["a", "z"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n \n\ufeff"])
async def test_a_file_is_the_same_batch_however_it_is_saved(files, fake, batch, encoding, ending):
    names = ["a", "é\u2028😀"]
    files.input.write_bytes(("\ufeff" + ending.join(map(files.line, names))).encode(encoding))
    await batch()
    files.ask(["new", *reversed(names)])
    await batch()
    assert len(files.results()) == 3
    assert files.answered() == fake.prompts() == sorted(["new", *names])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "has no requests"),
        (b'[{"custom_id": "a"}]', "is a JSON array"),
        (b'[\n{"custom_id": "a"},\n{"custom_id": "b"}\n]', "is a JSON array"),
        (b'{\n"body":\n{"prompt": "a"}\n}', "is indented JSON"),
        (b"custom_id,prompt\na,b", "it begins with 'custom_id,prompt'"),
        ('{"custom_id": "a"}\n'.encode("utf-16-le"), "is not text in UTF-8"),
        ("{}".encode("utf-16") + b"x", "truncated"),
    ],
)
async def test_another_kind_of_file_is_refused_whole(files, batch, content, cause):
    files.input.write_bytes(content)
    assert cause in await batch(exit_code=1)
    assert not files.output.exists()


async def test_a_run_goes_on_wherever_the_last_line_was_cut(files, fake, batch):
    files.ask("ab")
    await batch("--concurrency 1")
    whole = files.output.read_bytes()
    second = whole.index(b"\n") + 1
    for size in (1, 30, second - 1, second, second + 1, second + 60, len(whole) - 2):
        files.output.write_bytes(whole[:size])
        fake.bodies.clear()
        await batch("--concurrency 1")
        assert files.output.read_bytes() == whole
        assert fake.prompts() == (["b"] if size >= second - 1 else ["a", "b"])


async def test_an_output_with_anything_else_in_it_is_left_alone(files, fake, batch):
    files.ask("a")
    await batch()
    earlier = files.output.read_bytes()
    files.write(files.line("a", prompt="another"))
    for content, cause in [
        (earlier, '(custom_id "a") answers a request that -i in.jsonl does not have'),
        (earlier[:-9], "is not JSON"),
        (b"my notes", "is not JSON"),
        (b"{\n", "is not JSON"),
        (files.input.read_bytes(), "is not a batch result"),
    ]:
        files.output.write_bytes(content)
        assert f"line 1 of -o out.jsonl {cause}" in await batch(exit_code=1)
        assert files.output.read_bytes() == content
    assert len(fake.bodies) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o in.jsonl", "is the same file as -i"),
        ("-o link", "is the same file as -i"),
        ("-o pipe", "must be a regular file"),
        ("-i pipe", "must be a regular file"),
        ("-i missing", "cannot read -i missing: No such file"),
        ("-o missing/out", "cannot write -o missing/out: No such file"),
        ("-o ''", "give both files"),
    ],
)
async def test_paths_that_cannot_serve_are_refused(files, batch, flags, cause):
    files.ask("a")
    os.link(files.input, "link")
    os.mkfifo("pipe")
    assert cause in await batch(flags, 1)
    assert files.input.read_text() == files.line("a") + "\n"


async def test_a_second_run_on_one_output_is_refused(files, fake, batch, start_batch):
    async def hold(request, body):
        if len(fake.bodies) == 1:
            await released.wait()

    files.ask("a")
    fake.fail, released = hold, asyncio.Event()
    with start_batch(fake.url) as first:
        await until(lambda: fake.bodies or first.popen.poll() is not None)
        assert "another kvrelay batch is writing" in await batch(exit_code=1)
        released.set()
        await until(lambda: first.popen.poll() is not None)
    assert files.answered() == ["a"]


async def test_a_full_disk_ends_the_run_and_loses_nothing(files, fake, batch, start_batch):
    async def fill_the_disk(request, body):
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (1000, 1000))

    files.ask(names := "abcdefghij")
    fake.fail, working = fill_the_disk, fake.fail
    with start_batch(fake.url) as process:
        await until(lambda: process.popen.poll() is not None)
    assert f"cannot write -o out.jsonl: {os.strerror(errno.EFBIG)}" in process.output()
    fake.fail = working
    await batch()
    assert files.answered() == list(names)


async def test_memory_does_not_grow_with_the_bodies(files, fake, batch):
    async def forget(request, body):
        fake.bodies.clear()

    fake.fail = forget
    files.ask("a")
    await batch("-o imports.jsonl")
    files.write(*(files.line(str(number), prompt="x" * 200_000) for number in range(100)))
    tracemalloc.start()
    try:
        for _ in ("a whole run", "reading its results back"):
            await batch("--concurrency 1")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(files.answered()) == 100
    assert peak < files.input.stat().st_size * 0.75


async def test_an_integer_of_any_size_stays_exact(files, fake, batch):
    files.write(files.line("a", guided_json=(schema := {"const": 10**30 + 1})))
    await batch()
    assert fake.bodies[0]["guided_json"] == schema
    assert files.results()[0]["response"]["body"]["guided_json"] == schema
