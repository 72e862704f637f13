"""Loads and unloads the cluster's adapters by name."""

import asyncio
import logging
import os
import reprlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path

from kvrelay.loader.adapter_config import CONFIG_FILE, TENSORS_FILE
from kvrelay.runtime.clock import steady_unix_ns
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.weights_root import check_root, folder_under, refuse_outside
from kvrelay_gateway.cluster.adapter_files import AdapterFiles, describe_adapter
from kvrelay_gateway.cluster.catalog import GatewayCatalog
from kvrelay_gateway.errors import ApiError, Problem, at_most, invalid
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.requests.events import RequestEvent
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

MOST_ADAPTERS, MOST_NAME_LENGTH = 10_000, 256
TRIAL_SECONDS = 600


class Adapters:
    def __init__(
        self,
        settings: GatewaySettings,
        catalog: GatewayCatalog,
        dispatcher: Dispatcher,
        until_known: Callable[[int], Awaitable[None]],
    ) -> None:
        """`until_known` waits until the other gateways have the change with a stamp."""
        check_root(settings.weights_root)
        self.files = AdapterFiles(int(settings.adapter_copies_gib * 2**30))
        self._root, self._taken_names = settings.weights_root, settings.model_names
        self._catalog, self._dispatcher, self._until_known = catalog, dispatcher, until_known
        self._started = catalog.next_stamp()
        if settings.lora_modules is not None:
            catalog.publish(pb.Catalog(adapters=self._from_flags(settings.lora_modules)))
            catalog.watchers.append(self._drop_earlier_flags)

    async def load(self, name: str, path: str, limits: Limits) -> pb.Adapter:
        """It replaces any of that name, once a worker has computed a token with it."""
        if complaint := _complaint_about(name, self._taken_names):
            raise invalid("lora_name", f"is {reprlib.repr(name)}, {complaint}")
        count = len(self._catalog.adapters.keys() | {name})
        at_most("lora_name", count, MOST_ADAPTERS, "adapters", of="would make a number of")
        try:
            folder = await asyncio.to_thread(self._folder_of, path)
            adapter = await self.files.read(folder)
            check_room("lora_path", adapter, limits)
            entry = pb.NamedAdapter(name=name, path=str(folder), adapter=adapter)
            await self._try(entry)
        except StartupError as error:
            raise invalid("lora_path", f"is {path[:200]!r}, but {error}") from None
        await self._publish(entry)
        log.info("loaded the adapter %r, with digest %s", name, adapter.digest.hex()[:12])
        return adapter

    async def unload(self, name: str) -> None:
        if name not in self._catalog.adapters:
            message = f"lora_name is {reprlib.repr(name)}, which is no adapter's name"
            raise ApiError(Problem.NOT_FOUND, message, "lora_name", "model_not_found")
        await self._publish(pb.NamedAdapter(name=name))
        log.info("unloaded the adapter %r", name)

    async def _publish(self, entry: pb.NamedAdapter) -> None:
        entry.stamp = self._catalog.next_stamp()
        self._catalog.publish(pb.Catalog(adapters=[entry]))
        await self._until_known(entry.stamp)

    def _folder_of(self, path: str) -> Path:
        folder = folder_under(self._root, path)
        refuse_outside(self._root, [folder / CONFIG_FILE, folder / TENSORS_FILE])
        return folder

    async def _try(self, entry: pb.NamedAdapter) -> None:
        start = pb.Start(
            request_id="adapter trial",
            arrival_unix_ns=steady_unix_ns(),
            prompt=[0],
            choices=[pb.Start.Choice()],
            sampling=pb.Sampling(max_tokens=1, repetition_penalty=1),
            skip_cache=True,
            tenant="trial",
            adapter=entry.adapter,
        )
        request = self._dispatcher.submit(start, trial := _Trial())
        self.files.hold(entry)
        try:
            error = await asyncio.wait_for(trial.ended, TRIAL_SECONDS)
        except TimeoutError:
            error = ApiError(Problem.UNAVAILABLE, f"no worker tried it in {TRIAL_SECONDS} s")
        finally:
            request.end()
            self.files.release(entry.adapter.digest)
        if error:
            raise error.renamed({"model": "lora_path"})

    def _from_flags(self, given: Collection[str]) -> Iterator[pb.NamedAdapter]:
        if len(given) > MOST_ADAPTERS:
            raise StartupError(
                f"--lora-modules has {len(given)}, above the limit of {MOST_ADAPTERS}"
            )
        names = set(self._taken_names)
        for each in filter(None, given):
            name, _, path = (part.strip() for part in each.partition("="))
            folder = Path(os.path.abspath(os.path.expanduser(path)))
            try:
                if not path:
                    raise StartupError("that is not NAME=DIR")
                if complaint := _complaint_about(name, names):
                    raise StartupError(f"its name is {name!r}, {complaint}")
                if not folder.is_dir():
                    raise StartupError(f"{path} is not a folder")
                adapter = describe_adapter(folder)
            except StartupError as error:
                raise StartupError(f"--lora-modules has {each!r}, but {error}") from error
            names.add(name)
            yield pb.NamedAdapter(
                name=name, stamp=self._started, from_flags=True, path=str(folder), adapter=adapter
            )

    def _drop_earlier_flags(self, changes: pb.Catalog) -> None:
        """The flags of the gateway that started last hold, so a name can be taken out of them."""
        dropped = [
            pb.NamedAdapter(name=each.name, stamp=self._started, from_flags=True)
            for each in changes.adapters
            if each.from_flags and each.stamp < self._started
        ]
        self._catalog.publish(pb.Catalog(adapters=dropped))


def check_room(field: str, adapter: pb.Adapter, limits: Limits) -> None:
    because = "the workers' --adapter-cache-gib; a model on transformers' own code takes none"
    counted = "is an adapter whose parameters number"
    at_most(field, adapter.parameters, limits.adapter_parameters, because, of=counted)


def _complaint_about(name: str, taken: Collection[str]) -> str:
    if not (0 < len(name) <= MOST_NAME_LENGTH and name.isprintable()):
        return f"not 1 to {MOST_NAME_LENGTH} printable characters"
    return "which is taken" if name in taken else ""


class _Trial:
    """The output handler of a request that shows only whether it can be served."""

    def __init__(self) -> None:
        self.ended = asyncio.Future[ApiError | None]()

    def on_progress(self, news: RequestEvent) -> None:
        pass

    def on_scored(self, token: pb.Token) -> None:
        pass

    def on_token(self, token: pb.Token) -> bool:
        return True

    def on_end(self, error: ApiError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
