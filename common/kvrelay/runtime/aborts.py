"""The aborts of the last minute, by which gateways and workers refuse a request that comes late."""

from collections.abc import Iterator

from kvrelay.runtime.tombstones import Tombstones
from kvrelay_proto.v1.worker_pb2 import Abort


def concerns(abort: Abort, request_id: str, tenant: str) -> bool:
    return abort.request_id == request_id and abort.tenant in ("", tenant)


class Aborts:
    def __init__(self) -> None:
        self._tombstones = Tombstones()
        self.tick = self._tombstones.tick

    def __iter__(self) -> Iterator[Abort]:
        for tenant, _, request_id in (each.partition("/") for each in self._tombstones):
            yield Abort(request_id=request_id, tenant=tenant)

    def add(self, abort: Abort) -> None:
        self._tombstones.add(f"{abort.tenant}/{abort.request_id}")

    def cover(self, request_id: str, tenant: str) -> bool:
        return any(f"{each}/{request_id}" in self._tombstones for each in ("", tenant))
