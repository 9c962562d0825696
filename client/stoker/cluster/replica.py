"""A replica: one supervised worker, which listens on its node's address with its own CURVE keys."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec
import ray

from stoker.api.launch import connect
from stoker.config import paths
from stoker.config.file import Config
from stoker.core.logs import to_stderr
from stoker.core.transport import resolve_address
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.errors import StokerError
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import ADDRESS_SCHEME, Address

T = TypeVar("T")

# An ingress that dies cannot cancel its leases, so they expire when the worker has been idle.
_LEASE_IDLE_SECONDS = 60.0


class Lease(NamedTuple):
    """What an ingress needs in order to use a replica's worker."""

    address: Address
    models: dict[str, ModelInfo]


class Replica:
    """The Ray Serve deployment that runs a worker and leases it to the ingresses."""

    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        """Ray sends no requests until this returns, which is when the models have loaded."""
        home = paths.find_home()
        paths.sweep_private_folders(home)
        self._folder = paths.private_folder(home)
        self._address_file = Address(f"{ADDRESS_SCHEME}{self._folder / 'worker.json'}")
        settings = config.for_own_worker(self._address_file.endpoint, home)
        settings = msgspec.structs.replace(settings, address_host=ray.util.get_node_ip_address())
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def on_change() -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                loop.call_soon_threadsafe(changed.set)

        self._changed = changed
        self._supervisor = Supervisor(settings, config.supervisor, to_stderr, on_change=on_change)
        await self._wait_for(self._supervisor.ready.is_set)
        self._client, self._last_used = connect(self._address_file.endpoint), time.monotonic()
        ids = [each.model_id for each in config.models]
        self._models = {each: await self._client.aio.reload(each) for each in ids}

    async def lease(self) -> AsyncIterator[Lease]:
        """The ingress keeps this call open while it uses the worker, so that Ray sees the load."""
        address = await self._wait_for(self._healthy_address)
        self._last_used = time.monotonic()
        yield Lease(address, self._models)
        while (left := self._last_used + _LEASE_IDLE_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)

    async def check_health(self) -> None:
        """Fail only if the supervisor has given up, since it restarts a worker faster than Ray."""
        self._raise_if_failed()
        with suppress(StokerError):
            if (await self._client.aio.status(timeout=1)).streams:
                self._last_used = time.monotonic()

    def _healthy_address(self) -> Address | None:
        return resolve_address(self._address_file) if self._supervisor.healthy else None

    async def _wait_for(self, condition: Callable[[], T | None]) -> T:
        while not (result := condition()):
            self._raise_if_failed()
            self._changed.clear()
            await self._changed.wait()
        return result

    def _raise_if_failed(self) -> None:
        if failure := self._supervisor.failure:
            raise failure

    def __del__(self) -> None:
        if supervisor := getattr(self, "_supervisor", None):
            supervisor.stop()
            shutil.rmtree(self._folder, ignore_errors=True)
