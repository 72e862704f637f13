"""The HTTP routes for operators: those that show the workers, and those that change the cluster."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.http.middleware import TENANT, json_response
from kvrelay_gateway.api.http.receiving import read_body
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.cluster.status import status_of
from kvrelay_gateway.cluster.weights import WeightsUpdates
from kvrelay_gateway.inputs.validation import RequestModel, validate

Route = tuple[Callable[..., web.RouteDef], str, Callable[[web.Request], Awaitable[Any]]]
_Path = Annotated[str, Field(min_length=1, max_length=4096)]


class OneWorker(RequestModel):
    """A worker's id."""

    worker: str


class Pair(RequestModel):
    """Two workers' ids."""

    prefill: str
    decode: str


class AdapterName(RequestModel):
    lora_name: str


class AdapterFolder(AdapterName):
    lora_path: _Path


class NewWeights(RequestModel):
    model_path: _Path
    weight_version: Annotated[
        Annotated[str, Field(max_length=256)] | None,
        BeforeValidator(lambda given: str(given) if type(given) is int else given),
    ] = None
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False


ADMIN_MODELS = (OneWorker, Pair, AdapterName, AdapterFolder, NewWeights)


class AdminRoutes:
    def __init__(self, frontend: Frontend, file_errors: Callable[[], list[str]]) -> None:
        """`file_errors` says why edits of keys, tenants or certificates were not taken."""
        self._frontend, self._cluster, self._file_errors = frontend, frontend.cluster, file_errors
        self._updates = WeightsUpdates(frontend.cluster)
        frontend.metrics.watch_file_errors(lambda: len(file_errors()))

    def __iter__(self) -> Iterator[Route]:
        yield web.get, "/metrics", self._metrics
        yield web.get, "/status", self._status
        for path, body, work in (
            ("/status/probe", Pair, self._probe),
            ("/status/links", OneWorker, self._links),
            ("/v1/load_lora_adapter", AdapterFolder, self._load_adapter),
            ("/v1/unload_lora_adapter", AdapterName, self._unload_adapter),
            ("/update_weights_from_disk", NewWeights, self._update_weights),
        ):
            yield web.post, path, partial(self._post, body, work)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        """Tenants' usage is for admins only."""
        metrics, tenant = self._frontend.metrics, request.get(TENANT)
        return await metrics.serve(request, *[metrics.tenants] * bool(tenant and tenant.admin))

    async def _status(self, request: web.Request) -> web.StreamResponse:
        request[TENANT].require_admin("/status")
        catalog = self._cluster.catalog
        return json_response(
            {"model": self._frontend.model_names[0]}
            | await status_of(self._cluster)
            | {"weight_version": catalog.weights.version or None, "adapters": len(catalog.adapters)}
            | {"file_errors": self._file_errors()}
        )

    async def _post(
        self, body: type[RequestModel], work: Callable[[Any], Awaitable[Json]], request: web.Request
    ) -> web.StreamResponse:
        request[TENANT].require_admin(request.path)
        asked = await read_body(request, self._frontend, request[TENANT], partial(validate, body))
        return json_response(await work(asked))

    async def _probe(self, pair: Pair) -> Json:
        return await self._cluster.probe(pair.prefill, pair.decode)

    async def _links(self, named: OneWorker) -> Json:
        return await self._cluster.measure_links(named.worker)

    async def _load_adapter(self, asked: AdapterFolder) -> Json:
        limits = self._cluster.limits()
        adapter = await self._cluster.adapters.load(asked.lora_name, asked.lora_path, limits)
        return {"success": True, "lora_name": asked.lora_name, "digest": adapter.digest.hex()}

    async def _unload_adapter(self, asked: AdapterName) -> Json:
        await self._cluster.adapters.unload(asked.lora_name)
        return {"success": True, "lora_name": asked.lora_name}

    async def _update_weights(self, asked: NewWeights) -> Json:
        drain = 0 if asked.abort_all_requests else self._frontend.settings.update_drain_seconds
        version = (
            await self._updates.update(asked.model_path, asked.weight_version, drain)
        ).version
        message = "every worker serves the new weights"
        return {"success": True, "message": message, "weight_version": version}
