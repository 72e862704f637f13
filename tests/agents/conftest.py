import pytest

from tests.support import models, templates
from tests.support.fleet import Fleet
from tests.support.replies import Replies


@pytest.fixture(scope="session")
def keyed_cluster(tmp_path_factory):
    """A token is a byte, and the context has 2,048. It takes the API keys `one` and `two`."""
    folder = models.save(models.random_model(), tmp_path_factory.mktemp("keyed"))
    models.save_tokenizer(folder, ["<think>", "</think>"], templates.HERMES)
    with Fleet(folder) as fleet:
        for name in ("prefill0", "decode0"):
            fleet.add_worker(name, "--max-model-len 2048")
        flags = "--served-model-name m --api-key one,two --stream-keepalive-seconds 1"
        fleet.client = fleet.add_gateway(flags=flags, api_key="one")
        yield fleet


@pytest.fixture
def says(keyed_cluster):
    """Sets the model's reply, and returns a function that gives the latest prompt since."""
    replies = Replies(keyed_cluster.folder)

    def says(text):
        replies.script({"": text})
        return lambda: replies.prompts()[-1].text

    says("Hello.")
    return says
