"""Batches on real services."""

import contextlib
import re
import signal

import pytest

from tests.support.cluster import wait_until


async def test_each_route_is_answered(scripted, files, batch):
    chat, greedy = [{"role": "user", "content": "hi"}], {"temperature": 0}
    files.write(
        files.line("text", prompt="a", max_tokens=3, **greedy),
        files.line("chat", "/v1/chat/completions", messages=chat, max_tokens=3, **greedy),
        files.line("response", "/v1/responses", input="hi", max_output_tokens=3, **greedy),
        files.line("long", prompt="a", max_tokens=10**6),
        files.line("message", "/v1/messages", messages=chat, max_tokens=3, **greedy),
    )
    await batch(f"--url {scripted.url} --concurrency 1")
    text, chat, response, long, message = (each["response"] for each in files.results())
    assert text["body"]["choices"][0]["text"] == "bcd"
    assert text["body"]["id"].endswith(text["request_id"])
    assert text["request_id"]
    assert chat["body"]["choices"][0]["message"]["content"] == "abc"
    assert response["body"]["output"][0]["content"][0]["text"] == "abc"
    assert message["body"]["content"][0]["text"] == "abc"
    assert long["status_code"] == 400
    assert files.results()[3]["error"]["code"] == "context_length_exceeded"


@pytest.mark.thorough
def test_no_line_is_lost_or_repeated_through_kills(fleet, files, start_batch):
    def count():
        return files.output.read_bytes().count(b"\n") if files.output.exists() else 0

    @contextlib.contextmanager
    def run_under_way():
        """Adds lines, so that this run has some to answer however far the last one got."""
        for number in range(len(bodies), len(bodies) + 20):
            bodies[f"{number:02}"] = options | {"prompt": f"{number}", "max_tokens": 8}
        files.write(*(files.line(name, **body) for name, body in bodies.items()))
        before = count()
        with start_batch(client.url, "--concurrency", 4) as process:
            wait_until(lambda: count() > before)
            yield process
        assert "Traceback" not in process.output()

    client, options = fleet.start(), {"temperature": 0, "ignore_eos": True}
    bodies = {"00": options | {"prompt": "long", "max_tokens": 60}}
    client.hold.touch()  # The long answer cannot finish, so no run ends before it is interrupted.
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        with run_under_way() as process:
            process.popen.send_signal(number)
            assert process.popen.wait(60) == status
    with run_under_way() as process:
        fleet["gateway"].signal(signal.SIGKILL)
        wait_until(lambda: "Retrying" in process.output())
        client.hold.unlink()
        fleet["gateway"].exit_code()
        fleet["gateway"].start()
        assert process.popen.wait(200) == 0
    assert len(files.results()) == 61
    assert files.answered() == list(bodies)
    for result in files.results()[::10]:
        [choice] = result["response"]["body"]["choices"]
        assert choice["text"] == client.choice(**bodies[result["custom_id"]])["text"]


def test_a_terminal_shows_a_bar_that_counts_the_lines_of_earlier_runs(scripted, files, start_batch):
    def counts_shown(lines):
        files.write(*(files.line(f"{n}", prompt="a", max_tokens=1) for n in range(lines)))
        with start_batch(scripted.url, env={"TTY_COMPATIBLE": "1", "TERM": "xterm"}) as process:
            assert process.popen.wait(200) == 0
        counts = re.findall(r"\d/\d", process.output())
        return counts[0], counts[-1]

    assert counts_shown(2) == ("0/2", "2/2")
    assert counts_shown(3) == ("2/3", "3/3")
