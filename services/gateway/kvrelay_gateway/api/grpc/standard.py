"""gRPC's health and reflection services, which need no key.

Their libraries answer, but the middleware reads the requests, so that it bounds their memory too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from kvrelay.runtime.rpc import Health
from kvrelay_gateway.api.grpc.call import Call
from kvrelay_gateway.api.grpc.middleware import Method


def standard_services(
    readiness: Health, listed: Sequence[str]
) -> Mapping[str, Mapping[str, Method]]:
    """Each service's methods. Reflection lists these two services and `listed`."""
    names = [*listed, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflector: Any = reflection.ReflectionServicer(names)

    async def check(request: health_pb2.HealthCheckRequest, call: Call) -> Any:
        return await readiness.servicer.Check(request, call.context)

    async def reflect(request: reflection_pb2.ServerReflectionRequest, _: Call) -> Any:
        return next(reflector.ServerReflectionInfo([request], None))

    of_health, of_reflection = health_pb2.HealthCheckRequest, reflection_pb2.ServerReflectionRequest
    return {
        health.SERVICE_NAME: {
            "Check": Method(check, of_health, needs_key=False),
            "Watch": Method(readiness.servicer.Watch, of_health, needs_key=False),
        },
        reflection.SERVICE_NAME: {
            "ServerReflectionInfo": Method(reflect, of_reflection, streams_in=True, needs_key=False)
        },
    }
