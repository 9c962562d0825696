"""Assembles the worker, runs its periodic work, handles signals, and ends the process."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from pathlib import Path
from threading import Thread
from typing import NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup

from stoker_engine.backend.devices import gpu_backends
from stoker_engine.backend.native_log import start_backend
from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.pool.pool import ModelPool
from stoker_engine.process.standby import PoolMirror, describe_mirror
from stoker_engine.process.supervisor_pipe import SupervisorPipe
from stoker_engine.process.watchdog import Watchdog
from stoker_engine.runtime.logs import log
from stoker_engine.server.context import ServerState
from stoker_engine.server.server import Server
from stoker_engine.store.background import BackgroundStore
from stoker_protocol.errors import StokerError
from stoker_protocol.gpus import (
    BINDING,
    explain_missing_backend,
    find_system_gpus,
    reinstall_command,
)
from stoker_protocol.service import LogFormatter, SystemdNotifier
from stoker_protocol.settings import (
    ALIVE,
    BUSY,
    CANNOT_START,
    HAND_OVER,
    IDLE,
    MIRROR,
    MODELS,
    READY,
    STANDBY_PID,
    STANDING_BY,
    SUSPENDED,
    TAKE_OVER,
    WorkerSettings,
)

_TICK_SECONDS = 0.25
_SECONDS_TO_FLUSH, _SECONDS_TO_FLUSH_IF_SUSPENDED = 0.6, 0.2
_DISK_SCAN_SECONDS = 5.0  # A standby keeps up with the disk cache, so a take-over reads little.


async def run(settings: WorkerSettings, supervisor_pipe: SupervisorPipe | None) -> None:
    async with anyio.create_task_group() as tasks:
        await Worker(settings, supervisor_pipe, tasks).start()
    os._exit(1)  # The worker's tasks end only if something has gone wrong.


class Worker:
    """The worker process: a server on the event loop, and a decode loop on its own thread."""

    def __init__(
        self, settings: WorkerSettings, supervisor_pipe: SupervisorPipe | None, tasks: TaskGroup
    ) -> None:
        self._settings, self._supervisor_pipe, self._tasks = settings, supervisor_pipe, tasks
        # Without this task's context, anyio would not know which loop a callback runs on.
        self._post = partial(
            asyncio.get_running_loop().call_soon_threadsafe, context=copy_context()
        )
        self._notifier = SystemdNotifier(enabled=supervisor_pipe is None)
        folder, caching = Path(settings.cache_folder), settings.cache
        self._disk = DiskCache(folder, caching.max_disk_bytes) if caching.disk else None
        self._decode_loop = DecodeLoop(self._post, self._disk, standby=settings.keeps_standby)
        self._server: Server | None = None
        self._last_progress, self._last_mirror = 0, b""
        self._input: asyncio.Queue[bytes] = asyncio.Queue()

    async def start(self) -> None:
        spawn = self._tasks.start_soon
        if self._supervisor_pipe:
            on_line = partial(self._post, self._input.put_nowait)
            self._supervisor_pipe.listen(partial(self._post, self._exit), on_line)
        try:
            open_pool = (
                (await self._stand_by()).take_pool if self._settings.standby else self._new_pool
            )
            start_backend()
            self._server = server = Server(
                self._settings, self._decode_loop, open_pool, self._tasks
            )
            self._on_signal("SIGINT", self._exit)
            self._on_signal("SIGTERM", partial(spawn, self._drain, server))
            self._on_signal("SIGHUP", partial(spawn, self._reload_config, server))
            spawn(self._read_input, server)
            spawn(self._run_timer, server)
            spawn(self._exit_when_suspended, server)
            if server.state.suspensions.active:  # No service manager would wait for the models.
                self._announce_ready()
            await server.operator_models.load()
        except StokerError as error:
            formatter = LogFormatter(self._settings.log_format)
            print(formatter.announcement(logging.ERROR, f"error: {error}"), file=sys.stderr)
            self._exit(CANNOT_START)
        spawn(server.state.answers.maintain)
        self._announce_ready()
        Thread(target=_report_unsupported_gpu, name="gpu-check", daemon=True).start()

    def _announce_ready(self) -> None:
        self._notifier.ready()
        self._tell_supervisor(READY)

    def _new_pool(self) -> ModelPool:
        store = BackgroundStore(Path(self._settings.home), offline=self._settings.offline)
        return ModelPool(store, self._decode_loop, self._settings)

    async def _stand_by(self) -> PoolMirror:
        """Follow the active worker until the take-over."""
        mirror = PoolMirror(self._new_pool)

        async def follow(models: bytes) -> None:
            await mirror.follow(models)
            self._tell_supervisor(STANDING_BY)

        line = b""
        while line != TAKE_OVER:
            line = b""
            with anyio.move_on_after(_DISK_SCAN_SECONDS):
                line = await self._input.get()
            if line.startswith(MIRROR):
                self._tasks.start_soon(follow, line.removeprefix(MIRROR))
            if self._disk:
                self._disk.scan()
        self._tasks.start_soon(mirror.release)
        return mirror

    async def _read_input(self, server: Server) -> None:
        while line := await self._input.get():
            if line.startswith(STANDBY_PID):
                server.state.standby_pid = int(line.removeprefix(STANDBY_PID)) or None
            elif line == HAND_OVER:
                self._tasks.start_soon(self._hand_over, server)
            else:
                self._tasks.start_soon(self._apply_settings, server, line)

    def _on_signal(self, name: str, action: Callable[[], object]) -> None:
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: self._post(action))

    def _tell_supervisor(self, line: bytes) -> None:
        if self._supervisor_pipe:
            self._supervisor_pipe.send(line)

    async def _run_timer(self, server: Server) -> None:
        """Expire leases, send heartbeats, and exit if the worker has hung or has no clients."""
        loop, settings, state = self._decode_loop, self._settings, server.state
        watchdog = Watchdog(loop, settings.stall_seconds)
        last_step, idle_seconds = None, 0.0
        while loop.alive:
            await anyio.sleep(_TICK_SECONDS)
            server.tick(_TICK_SECONDS)
            watchdog.tick(_TICK_SECONDS)
            state.stalled = watchdog.stalled
            state.exit_log.note_hung(watchdog.hung)
            if not watchdog.hung:
                self._notifier.healthy()
                if loop.step is last_step:
                    loop.repeat_progress()
            elif self._supervisor_pipe:
                _crash(server, f"Computing has made no progress for {watchdog.quiet_seconds:.0f} s")
            last_step = loop.step
            self._send_heartbeat(state)
            in_use = len(state.sessions) or state.answers.runs
            idle_seconds = 0.0 if in_use else idle_seconds + _TICK_SECONDS
            if settings.idle_seconds is not None and idle_seconds > settings.idle_seconds:
                self._exit(IDLE)
        _crash(server, "The decode loop has failed")

    def _send_heartbeat(self, state: ServerState) -> None:
        """Say too whether a standby's start would be in the way, and which models it needs."""
        if self._supervisor_pipe:
            progress, mirror = self._decode_loop.compute_lock.progress, describe_mirror(state)
            is_busy = progress != self._last_progress or any(each.queued for each in state.sessions)
            self._tell_supervisor(BUSY if is_busy else ALIVE)
            if mirror != self._last_mirror:
                self._tell_supervisor(MIRROR + mirror + b"\n")
            self._last_progress, self._last_mirror = progress, mirror

    async def _drain(self, server: Server) -> None:
        """Finish the open requests and exit. A second SIGTERM exits at once."""
        if not server.state.draining:
            self._notifier.stopping()
            with anyio.move_on_after(self._settings.drain_seconds):
                await server.drain()
        self._exit()

    async def _hand_over(self, server: Server) -> None:
        """Clients resume every request on the next worker, except for a call to a plugin."""
        with anyio.move_on_after(self._settings.drain_seconds):
            while server.runs_plugin_call:  # noqa: ASYNC110
                await anyio.sleep(_TICK_SECONDS)
        self._exit()

    async def _reload_config(self, server: Server) -> None:
        """Get new settings from the CLI, which alone knows the config file and the flags."""
        if command := self._settings.print_settings:
            result = await anyio.run_process(command, check=False)
            if result.returncode:
                reason = result.stderr.decode(errors="replace").strip()
                return log.error("The config is not reloaded: %s", reason)
            await self._apply_settings(server, result.stdout)

    async def _apply_settings(self, server: Server, line: bytes) -> None:
        """The keys change first, because the models may take long to fetch, or fail to load."""
        try:
            requested = msgspec.json.decode(line, type=WorkerSettings)
            new = self._settings.reloaded(requested)
            server.set_allowed_keys(new.allowed_clients, new.operators)
            await server.operator_models.replace(new.models)
        except StokerError as error:
            log.error("The models are not reloaded: %s", error)
        else:
            self._settings = new
            log.info("The keys and the models are reloaded")
            if names := new.needing_restart(requested):
                log.warning("These changed settings need a restart: %s", ", ".join(names))
        self._tell_supervisor(MODELS + msgspec.json.encode(self._settings.models) + b"\n")

    async def _exit_when_suspended(self, server: Server) -> None:
        """Free the device by ending this process. With no supervisor, it starts the next itself."""
        await server.state.suspensions.must_exit.wait()
        log.info("The worker is restarting, to free its device")
        if server.state.draining:
            self._exit()
        self._close(_SECONDS_TO_FLUSH_IF_SUSPENDED)
        if not self._supervisor_pipe and sys.platform != "win32":
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the next worker sets a handler.
            os.execve(sys.executable, sys.orig_argv, os.environ | self._settings.to_variables())
        os._exit(SUSPENDED)

    def _exit(self, code: int = 0) -> NoReturn:
        """Skip Python's clean-up, which would free llama.cpp's memory while threads use it."""
        self._notifier.stopping()
        self._close(_SECONDS_TO_FLUSH)
        os._exit(code)

    def _close(self, seconds_to_flush: float) -> None:
        if self._server:
            self._server.close()
        if self._disk:
            self._disk.flush(seconds_to_flush)
        sys.stderr.flush()


def _report_unsupported_gpu() -> None:
    """Log a GPU that llama.cpp has no backend for. It has its own thread, as nvidia-smi is slow."""
    gpus = find_system_gpus()
    if not gpus or gpus[0].usable_backend(gpu_backends()):
        return
    gpu = gpus[0]
    level = logging.INFO if gpu.is_slow else logging.WARNING
    if getattr(sys, "frozen", False):  # A bundled app's user cannot replace its llama.cpp.
        return log.log(level, "This app's build of llama.cpp cannot use the %s", gpu.name)
    from importlib import metadata  # Slow to import, and not needed on most machines.

    command = reinstall_command(metadata.version(BINDING), gpu)
    log.log(level, "%s %s", explain_missing_backend(gpu), command)


def _crash(server: Server, reason: str) -> NoReturn:
    """Exit without telling the clients, so that they count it against their running requests."""
    log.error("%s", reason)
    server.state.exit_log.note_crash(reason)
    os._exit(1)
