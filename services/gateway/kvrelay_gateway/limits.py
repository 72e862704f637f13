from collections.abc import Sequence

from kvrelay.kv.pool import room_per_choice
from kvrelay_proto.v1 import worker_pb2 as pb


class Limits:
    """What every worker can serve, so that a request can be resumed on any of them."""

    def __init__(self, workers: Sequence[pb.WorkerInfo]) -> None:
        decoders = [info for info in workers if info.role == pb.ROLE_DECODE]
        self.vocabulary = min(info.vocabulary for info in workers)
        self.context = min(info.max_context for info in workers)
        self.choices = min(info.max_sequences for info in decoders)
        decoders.sort(key=lambda info: -info.kv_blocks_total)
        self._fewest_blocks = {info.block_size: info.kv_blocks_total for info in decoders}

    def pool_room(self, prompt: int, choices: int) -> int:
        pools = self._fewest_blocks.items()
        return min(room_per_choice(prompt, choices, blocks, size) for size, blocks in pools)
