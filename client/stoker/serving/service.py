"""A supervised worker as a service, with its gateway if it has one."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack

import msgspec
import zmq

from stoker import places
from stoker.config import Config
from stoker.core.connection import Connection
from stoker.gateway.port import open_port
from stoker.gateway.upstream import by_id
from stoker.logs import log, start_logging, to_stderr
from stoker.serving.checks import checked_settings
from stoker.serving.reloader import Reloader
from stoker.supervision.ownership import owning
from stoker.supervision.supervisor import Supervisor
from stoker_protocol.errors import AbortedError, ConfigError
from stoker_protocol.service import Notifier
from stoker_protocol.settings import CANNOT_START, Address, WorkerSettings

_TICK = 0.05


class Service:
    def __init__(self, read: Callable[[], Config]) -> None:
        self._config = read()
        pair = zmq.curve_keypair() if self._config.key else ()
        self._gateway_keys = [key.decode() for key in pair]
        settings = checked_settings(self._config)
        self._settings = self._allowing(settings, settings.allowed_clients)
        self._say = start_logging(self._config.log_level, self._config.log_format)
        self._notifier = Notifier()
        self._reloader = Reloader(read, self._config)
        self._reloader.appliers.append(self._reconfigure)
        self._stopping, self._hurry = threading.Event(), threading.Event()

    def run(self) -> int:
        """Return the exit code."""
        config, endpoint = self._config, self._settings.endpoint
        with ExitStack() as stack:
            port = open_port(config) if config.http.address else None
            if not stack.enter_context(owning(endpoint, seconds=1)):
                raise ConfigError(f"Another worker is already running at {endpoint}")
            self._obey_signals()
            self._supervisor = Supervisor(self._settings, config.supervisor, to_stderr)
            stack.callback(self._drain)
            self._with_gateway(port) if port else self._alone()
        if (failure := self._supervisor.failure) is None:
            return 0
        if failure.details["exit_code"] != CANNOT_START:  # The worker's log has the rest.
            self._say(f"error: {failure.message.splitlines()[0]}")
        return 1

    def _alone(self) -> None:
        announced = False
        while self._tick() and not self._stopping.wait(_TICK):
            if self._supervisor.ready.is_set() and not announced:
                announced = True
                self._say(f"Serving {self._settings.endpoint}")

    def _with_gateway(self, port: socket.socket) -> None:
        from stoker.gateway.one_worker import OneWorker
        from stoker.gateway.server import Gateway  # This is slow, so the worker starts meanwhile.

        address = Address(places.dialled(self._settings.endpoint))
        if secret := self._settings.secret_key:
            server_key = zmq.curve_public(secret.encode()).decode()
            address = Address(address.endpoint, server_key, self._gateway_keys[1])
        connection = Connection([address], self._config.http.worker_timeout_seconds)

        offered = self._supervisor.models
        upstream = OneWorker(connection, by_id(offered))

        def tick() -> None:
            nonlocal offered
            if offered is not self._supervisor.models:
                upstream.offer(by_id(offered := self._supervisor.models))
            if not self._tick() and self._supervisor.failure:
                connection.shut(self._supervisor.failure)

        gateway = Gateway(port, self._config, upstream, self._notifier, tick)
        self._reloader.appliers.append(gateway.adopt_keys)
        try:
            if not self._stopping.is_set():
                gateway.serve_all(self._say)
        finally:
            connection.shut(AbortedError("The gateway has stopped"))
            self._stopping.set()
            self._obey_signals()

    def _tick(self) -> bool:
        """Return whether there is still a worker to serve."""
        self._reloader.tick()
        if self._supervisor.ready.is_set():
            self._notifier.ready()
        if self._supervisor.healthy:
            self._notifier.healthy()
        return self._supervisor.running

    def _drain(self) -> None:
        self._notifier.stopping()
        self._supervisor.drain()
        while self._tick() and not self._hurry.wait(_TICK):
            pass
        self._supervisor.stop()

    def _obey_signals(self) -> None:
        def stop(*_: object) -> None:
            (self._hurry if self._stopping.is_set() else self._stopping).set()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)

    def _allowing(self, settings: WorkerSettings, clients: list[str]) -> WorkerSettings:
        """The gateway is a client like any other, and needs a key too."""
        allowed = [*clients, *self._gateway_keys[:1]]
        return msgspec.structs.replace(settings, allowed_clients=allowed)

    def _reconfigure(self, config: Config) -> None:
        """Settings that need a restart are not checked, so they cannot block a revocation."""
        allowed = config.allowed_after_reload()
        if self._settings.secret_key and not allowed:
            log.warning("The allow-list is empty, so every ZeroMQ client is refused")
        settings = msgspec.structs.replace(self._settings, models=config.models)
        self._supervisor.reconfigure(self._allowing(settings, allowed))
