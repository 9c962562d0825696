"""Puts the worker together, runs its clock, and ends the process."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import anyio

from stoker_engine.backend.native_log import start_backend
from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.loop import DecodeLoop
from stoker_engine.lifeline import Lifeline
from stoker_engine.logs import log
from stoker_engine.server.server import Server
from stoker_protocol.errors import StokerError
from stoker_protocol.settings import ALIVE, CANNOT_START, READY, WorkerSettings

_TICK = 0.25
_SECONDS_TO_FLUSH = 0.6


async def run(settings: WorkerSettings, lifeline: Lifeline | None) -> None:
    start_backend()
    loop = asyncio.get_running_loop()
    caching = settings.cache
    disk = DiskCache(Path(settings.cache_folder), caching.max_disk_bytes) if caching.disk else None
    decode_loop = DecodeLoop(loop.call_soon_threadsafe, disk)
    async with anyio.create_task_group() as tasks:
        server = None
        try:
            server = Server(settings, decode_loop, tasks)

            def stop(*_: object) -> None:
                loop.call_soon_threadsafe(_exit, server, disk, 0)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, stop)
            if lifeline:
                lifeline.watch(stop)
            tasks.start_soon(_keep_time, server, decode_loop, lifeline, settings.stall_seconds)
            await server.load_catalogue()
        except StokerError as error:
            print(f"error: {error}", file=sys.stderr)
            _exit(server, disk, CANNOT_START)
        if lifeline:
            lifeline.say(READY)


async def _keep_time(
    server: Server, decode_loop: DecodeLoop, lifeline: Lifeline | None, stall_seconds: float
) -> None:
    """Time is counted in ticks and not read from a clock, so that a suspend is no hang."""
    step, running_for = None, 0.0
    while decode_loop.alive:
        await anyio.sleep(_TICK)
        server.age(_TICK)
        running_for = running_for + _TICK if decode_loop.step is step else 0.0
        step = decode_loop.step
        if lifeline and step and running_for > step.longest_seconds + stall_seconds:
            log.error("A decode step has not ended after %.0f s", running_for)
            os._exit(1)
        if lifeline:
            lifeline.say(ALIVE)
    log.error("The decode loop has failed")
    os._exit(1)  # Without a word to the clients, so that they count this as a crash.


def _exit(server: Server | None, disk: DiskCache | None, code: int) -> NoReturn:
    """Other threads may be inside llama.cpp, which an orderly exit would free from under them."""
    if server:
        server.close()
    if disk:
        disk.flush(_SECONDS_TO_FLUSH)
    sys.stderr.flush()
    os._exit(code)
