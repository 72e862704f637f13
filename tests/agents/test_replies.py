"""The scripted sampler that the other tests here rest on."""

from tests.support.cluster import wait_until
from tests.support.replies import Replies


def test_a_scripted_reply_goes_on_after_its_worker_is_killed(fleet):
    client, replies = fleet.start(decode=2), Replies(fleet.folder)
    replies.script({"": "Not this.", "weather": (reply := "It will rain, and then clear up.")})
    fleet.start_with("killed_midway", "decode0")
    prompt = "What will the weather be tomorrow?"

    def is_killed_after_a_reply():
        assert client.choice(prompt, max_tokens=99)["text"] == reply
        return not fleet["decode0"].switch("killed_midway").exists()

    wait_until(is_killed_after_a_reply)
    [noted] = replies.prompts()
    assert (noted.text, noted.tokens, noted.cached) == (prompt, len(prompt), 0)
