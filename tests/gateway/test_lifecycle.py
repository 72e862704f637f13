"""What a request does when the workers that it was admitted for are gone, or not yet there."""

from unittest import mock

import pytest

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.http.messages.body import read_messages
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.tenant import ANONYMOUS
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.routing import SimulatedFleet, start_of


@pytest.mark.parametrize(("short_context", "shortened"), [(0, [156]), (255, [156]), (256, [])])
def test_a_resumed_answer_is_shortened_unless_that_changes_longropes_factors(
    short_context, shortened
):
    fleet, output = SimulatedFleet(0, 2), mock.Mock(**{"on_token.return_value": False})
    large, small = fleet["decode0"], fleet["decode1"]
    large.info.short_context = small.info.short_context = short_context
    small.info.max_context = 256
    fleet.router.update_limits()
    dispatcher = Dispatcher(fleet.router, new_wait_periods=9, resume_wait_periods=9)
    (start := start_of([1] * 100, open_ended=True)).sampling.max_tokens = 1000
    dispatcher.submit(start, output)
    [begun] = (each for each in fleet.commands if each.HasField("start"))
    dispatcher.receive(large, pb.Event(attempt=begun.attempt, token={"position": 100}))
    assert output.on_token.called
    fleet.commands.clear()
    dispatcher.detach(large)
    resumed = [each.start for each in fleet.commands if each.HasField("start")]
    assert [each.sampling.max_tokens for each in resumed] == shortened


async def test_a_chat_waits_only_once_for_a_first_worker(tiny_model):
    settings = GatewaySettings(model=str(tiny_model), min_workers=0)
    checkpoint = open_checkpoint(settings.model)
    cluster = Cluster(settings, fingerprint_of(checkpoint))
    cluster.lacks_limits, cluster.wait_for_limits = lambda: True, mock.AsyncMock()
    frontend = Frontend(settings, checkpoint, cluster)
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with pytest.raises(ApiError, match="starting"):
        await frontend.submit(lambda: read_messages(body), 1, mock.MagicMock(), ANONYMOUS)
    assert cluster.wait_for_limits.await_count == 1
