"""Puts the worker together, runs its clock, obeys signals, and ends the process."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup

from stoker_engine.backend.native_log import start_backend
from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.process.supervisor_pipe import SupervisorPipe
from stoker_engine.process.watchdog import Watchdog
from stoker_engine.runtime.logs import log
from stoker_engine.server.server import Server
from stoker_protocol.errors import StokerError
from stoker_protocol.service import LogFormatter, SystemdNotifier
from stoker_protocol.settings import ALIVE, CANNOT_START, IDLE, MODELS, READY, WorkerSettings

_TICK = 0.25
_SECONDS_TO_FLUSH = 0.6


async def run(settings: WorkerSettings, supervisor_pipe: SupervisorPipe | None) -> None:
    start_backend()
    async with anyio.create_task_group() as tasks:
        await Worker(settings, supervisor_pipe, tasks).start()
    os._exit(1)  # Its tasks never end unless something has gone wrong.


class Worker:
    def __init__(
        self, settings: WorkerSettings, supervisor_pipe: SupervisorPipe | None, tasks: TaskGroup
    ) -> None:
        self._settings, self._supervisor_pipe, self._tasks = settings, supervisor_pipe, tasks
        # Without this task's context, anyio would not know what loop a callback runs on.
        self._post = partial(
            asyncio.get_running_loop().call_soon_threadsafe, context=copy_context()
        )
        self._notifier = SystemdNotifier(enabled=supervisor_pipe is None)
        folder, caching = Path(settings.cache_folder), settings.cache
        self._disk = DiskCache(folder, caching.max_disk_bytes) if caching.disk else None
        self._decode_loop = DecodeLoop(self._post, self._disk)
        self._server: Server | None = None

    async def start(self) -> None:
        try:
            self._server = server = Server(self._settings, self._decode_loop, self._tasks)
            self._on_signal("SIGINT", self._exit)
            self._on_signal("SIGTERM", partial(self._tasks.start_soon, self._drain, server))
            self._on_signal("SIGHUP", partial(self._tasks.start_soon, self._read_again, server))
            if self._supervisor_pipe:
                adopt = partial(self._post, self._tasks.start_soon, self._adopt, server)
                self._supervisor_pipe.watch(partial(self._post, self._exit), adopt)
            self._tasks.start_soon(self._keep_time, server)
            await server.load_catalogue()
        except StokerError as error:
            formatter = LogFormatter(self._settings.log_format)
            print(formatter.announcement(logging.ERROR, f"error: {error}"), file=sys.stderr)
            self._exit(CANNOT_START)
        self._notifier.ready()
        if self._supervisor_pipe:
            self._supervisor_pipe.say(READY)

    def _on_signal(self, name: str, action: Callable[[], object]) -> None:
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: self._post(action))

    async def _keep_time(self, server: Server) -> None:
        loop, settings = self._decode_loop, self._settings
        watchdog = Watchdog(loop, settings.stall_seconds)
        step, alone_for = None, 0.0
        while loop.alive:
            await anyio.sleep(_TICK)
            server.age(_TICK)
            watchdog.tick(_TICK)
            server.stalled = watchdog.stalled
            server.exit_log.note_hung(watchdog.hung)
            alone_for = 0.0 if server.has_clients else alone_for + _TICK
            if not watchdog.hung:
                self._notifier.healthy()
                if loop.step is step:
                    loop.repeat_progress()
            elif self._supervisor_pipe:
                _crash(server, f"Computing has made no progress for {watchdog.quiet_seconds:.0f} s")
            step = loop.step
            if self._supervisor_pipe:
                self._supervisor_pipe.say(ALIVE)
            if settings.idle_seconds is not None and alone_for > settings.idle_seconds:
                self._exit(IDLE)
        _crash(server, "The decode loop has failed")

    async def _drain(self, server: Server) -> None:
        """A second SIGTERM does not wait."""
        if server.start_draining():
            self._notifier.stopping()
            with anyio.move_on_after(self._settings.drain_seconds):
                while server.has_work:  # noqa: ASYNC110
                    await anyio.sleep(0.02)
        self._exit()

    async def _read_again(self, server: Server) -> None:
        """Only the command line can read a config file and its flags, so it is asked."""
        if command := self._settings.print_settings:
            done = await anyio.run_process(command, check=False)
            if done.returncode:
                reason = done.stderr.decode(errors="replace").strip()
                return log.error("The config is not reloaded: %s", reason)
            await self._adopt(server, done.stdout)

    async def _adopt(self, server: Server, line: bytes) -> None:
        """Keys change at once. Models may take long to fetch, and may turn out not to load."""
        try:
            asked = msgspec.json.decode(line, type=WorkerSettings)
            new = self._settings.reloaded(asked)
            server.allow(new.allowed_clients)
            await server.offer(new.models)
        except StokerError as error:
            return log.error("The models are not reloaded: %s", error)
        self._settings = new
        log.info("The keys and the models are reloaded")
        if names := new.needing_restart(asked):
            log.warning("These changed settings need a restart: %s", ", ".join(names))
        if self._supervisor_pipe:
            self._supervisor_pipe.say(MODELS + msgspec.json.encode(new.models) + b"\n")

    def _exit(self, code: int = 0) -> NoReturn:
        """Other threads may be inside llama.cpp, which an orderly exit would free under them."""
        self._notifier.stopping()
        if self._server:
            self._server.close()
        if self._disk:
            self._disk.flush(_SECONDS_TO_FLUSH)
        sys.stderr.flush()
        os._exit(code)


def _crash(server: Server, reason: str) -> NoReturn:
    """Exit without telling the clients, so that they count it against their running requests."""
    log.error("%s", reason)
    server.exit_log.note_crash(reason)
    os._exit(1)
