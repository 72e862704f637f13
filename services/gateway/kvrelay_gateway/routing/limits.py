from collections.abc import Sequence

from kvrelay.cache.proto import capacity_of
from kvrelay_proto.v1 import worker_pb2 as pb


def room_on(info: pb.WorkerInfo, prompt: int, choices: int) -> int:
    """How many tokens each choice can add to a prompt on this decode worker."""
    if info.protocol.version == 1:  # Its choices must all fit at once.
        shared = prompt // info.block_size
        return (shared + (info.kv_blocks_total - shared) // choices) * info.block_size - prompt
    return capacity_of(info).longest_request(choices) - prompt


class Limits:
    """What every worker can serve, so that a request can be resumed on any of them."""

    def __init__(self, everyone: Sequence[pb.WorkerInfo]) -> None:
        workers = [info for info in everyone if info.role != pb.ROLE_ENCODE]
        decoders = [info for info in workers if info.role == pb.ROLE_DECODE]
        self.vocabulary = min(info.vocabulary for info in workers)
        self.context = min(info.max_context for info in workers)
        self.short_context = min(info.short_context or info.max_context for info in workers)
        """Above this length a LongRoPE model uses its long factors. Otherwise it is `context`."""
        self.image_tokens = min(info.vision.max_image_tokens for info in everyone)
        """The most for one image. It is 0 if any worker takes none."""
        self.adapter_parameters = min(info.adapter_parameters for info in workers)
        self.experts_per_token = min(info.experts_per_token for info in workers)
        self.choices = min(info.max_sequences for info in decoders)
        self._kinds = {(capacity_of(info), info.protocol.version): info for info in decoders}

    def pool_room(self, prompt: int, choices: int) -> int:
        return min(room_on(info, prompt, choices) for info in self._kinds.values())
