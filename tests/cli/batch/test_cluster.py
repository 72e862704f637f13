"""Batches on real services."""

import signal

from tests.support.cluster import wait_until


async def test_each_route_is_answered(scripted, files, batch):
    chat, greedy = [{"role": "user", "content": "hi"}], {"temperature": 0}
    files.write(
        files.line("text", prompt="a", max_tokens=3, **greedy),
        files.line("chat", "/v1/chat/completions", messages=chat, max_tokens=3, **greedy),
        files.line("response", "/v1/responses", input="hi", max_output_tokens=3, **greedy),
        files.line("long", prompt="a", max_tokens=10**6),
    )
    await batch(f"--url {scripted.url} --concurrency 1")
    text, chat, response, long = (each["response"] for each in files.results())
    assert text["body"]["choices"][0]["text"] == "bcd"
    assert text["body"]["id"].endswith(text["request_id"])
    assert text["request_id"]
    assert chat["body"]["choices"][0]["message"]["content"] == "abc"
    assert response["body"]["output"][0]["content"][0]["text"] == "abc"
    assert long["status_code"] == 400
    assert files.results()[3]["error"]["code"] == "context_length_exceeded"


def test_no_line_is_lost_or_repeated_through_kills(fleet, files, start_batch):
    def count():
        return files.output.read_bytes().count(b"\n") if files.output.exists() else 0

    def start():
        return start_batch(client.url, "--concurrency", 2)

    def hold_after_a_result():
        """Freezes the gateway, so that the run cannot end before it is interrupted."""
        before = count()
        wait_until(lambda: count() > before)
        fleet["gateway"].signal(signal.SIGSTOP)

    client, names = fleet.start(), [f"{number:03}" for number in range(150)]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    files.write(*(files.line(name, prompt=name, **options) for name in names))
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        with start() as process:
            hold_after_a_result()
            process.popen.send_signal(number)
            assert process.popen.wait(60) == status
        assert "Traceback" not in process.output()
        fleet["gateway"].signal(signal.SIGCONT)
    with start() as process:
        hold_after_a_result()
        fleet["gateway"].signal(signal.SIGKILL)
        wait_until(lambda: "Retrying" in process.output())
        fleet["gateway"].exit_code()
        fleet["gateway"].start()
        assert process.popen.wait(200) == 0
    assert sorted(each["custom_id"] for each in files.results()) == files.answered() == names
    for result in files.results()[::15]:
        [choice] = result["response"]["body"]["choices"]
        assert choice["text"] == client.choice(result["custom_id"], **options)["text"]
