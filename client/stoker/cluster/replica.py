"""One replica: a supervised worker that listens on its node's address, with keys of its own."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
import ray

from stoker import places
from stoker.config import Config
from stoker.core.link import look_up
from stoker.launch import connect
from stoker.logs import to_stderr
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.errors import StokerError
from stoker_protocol.settings import ADDRESS_SCHEME, Address

_LOOK_EVERY = 0.05
_FORSAKEN_AFTER = 60.0


class Lease(NamedTuple):
    address: Address
    embedders: list[str]


class Replica:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        """Ray sends it no requests until this returns, with the models loaded."""
        home = places.find_home()
        places.sweep_private_folders(home)
        self._folder = places.private_folder(home)
        self._file = Address(f"{ADDRESS_SCHEME}{self._folder / 'worker.json'}")
        settings = config.for_own_worker(self._file.endpoint, home)
        settings = msgspec.structs.replace(settings, address_host=ray.util.get_node_ip_address())
        self._supervisor = Supervisor(settings, config.supervisor, to_stderr)
        while not self._supervisor.ready.is_set():
            self._raise_if_given_up()
            await asyncio.sleep(_LOOK_EVERY)
        self._client, self._wanted_at = connect(self._file.endpoint), time.monotonic()
        models = (await self._client.aio.status()).models
        self._embedders = [each.model_id for each in models if each.model_type == "embedding"]

    async def lease(self) -> AsyncIterator[Lease]:
        """The ingress holds this open while it uses the worker, so that Ray sees the load."""
        while not self._supervisor.healthy or (address := look_up(self._file)) is None:
            self._raise_if_given_up()
            await asyncio.sleep(_LOOK_EVERY)
        self._wanted_at = time.monotonic()
        yield Lease(address, self._embedders)
        while time.monotonic() - self._wanted_at < _FORSAKEN_AFTER:  # noqa: ASYNC110
            await asyncio.sleep(_FORSAKEN_AFTER / 4)  # An ingress that dies cancels nothing.

    async def check_health(self) -> None:
        """The supervisor replaces a worker faster than Ray could, until it gives up."""
        self._raise_if_given_up()
        with suppress(StokerError):
            if (await self._client.aio.status(timeout=1)).streams:
                self._wanted_at = time.monotonic()

    def _raise_if_given_up(self) -> None:
        if failure := self._supervisor.failure:
            raise failure

    def __del__(self) -> None:
        if supervisor := getattr(self, "_supervisor", None):
            supervisor.stop()
            shutil.rmtree(self._folder, ignore_errors=True)
