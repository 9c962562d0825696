"""Checks and runs a service: a supervised worker, and a gateway if it has an HTTP address."""

import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
import zmq

from stoker.config import paths
from stoker.config.file import Config
from stoker.core.connection import Connection
from stoker.core.logs import log, start_logging, to_stderr
from stoker.gateway.listener import check_listener, open_listener
from stoker.serving.reloader import ConfigReloader
from stoker.supervision.process import worker_command
from stoker.supervision.supervisor import Supervisor, endpoint_lock
from stoker_protocol.errors import AbortedError, ConfigError
from stoker_protocol.service import SystemdNotifier
from stoker_protocol.settings import CANNOT_START, Address, Limits, WorkerSettings, check_endpoint

# The settings that only the worker reads, so that a hand-over to a new worker applies them.
_HANDED_OVER = (
    *("offline", "drain_seconds", "threads", "speculation", "plugins", "pool", "cache"),
    *("supervisor.hang_seconds", "supervisor.standby", "supervisor.standby_loads_all"),
)
_GATEWAY_LIMITS = ("max_frame_bytes", "max_nesting")
_WORKER_LIMITS = [f"limits.{n}" for n in Limits.__struct_fields__ if n not in _GATEWAY_LIMITS]


class Service:
    """Runs `stoker serve` on the main thread: handles signals, reloads and notifies systemd."""

    def __init__(self, read_config: Callable[[], Config]) -> None:
        self._config = config = read_config()
        # If the worker uses CURVE, the gateway needs a key pair like any other client.
        self._gateway_keys = [key.decode() for key in zmq.curve_keypair()] if config.key else []
        settings = _worker_settings(config)
        self._settings = self._with_clients(settings, settings.allowed_clients)
        self._announce = start_logging(config.log_level, config.log_format)
        self._notifier = SystemdNotifier()
        # Unlike `threading.Event`, a `SimpleQueue` is safe to use in a signal handler.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._reloader = ConfigReloader(
            read_config, config, on_signal=self._wake, handed_over=[*_HANDED_OVER, *_WORKER_LIMITS]
        )
        self._reloader.subscribers.append(self._reconfigure_worker)
        self._stopping = self._skip_drain = self._upgrade_requested = False
        if hasattr(signal, "SIGUSR2"):
            signal.signal(signal.SIGUSR2, self._request_upgrade)

    def run(self) -> int:
        """Serve until SIGTERM or SIGINT, or until no worker can start. Return the exit code."""
        config, endpoint = self._config, self._settings.endpoint
        with ExitStack() as stack:
            listener = open_listener(config) if config.http.address else None
            if not stack.enter_context(endpoint_lock(endpoint, seconds=1)):
                raise ConfigError(f"Another worker is already running at {endpoint}")
            self._handle_stop_signals()
            self._supervisor = Supervisor(
                self._settings, config.supervisor, to_stderr, on_change=self._wake
            )
            stack.callback(self._drain)
            if listener:
                self._serve_with_gateway(listener)
            else:
                self._serve_without_gateway()
        if (failure := self._supervisor.failure) is None:
            return 0
        if failure.details["exit_code"] != CANNOT_START:  # Otherwise the worker has logged why.
            self._announce(f"error: {failure.message.splitlines()[0]}")
        return 1

    def _serve_without_gateway(self) -> None:
        self._wait_until(lambda: self._stopping or self._supervisor.ready.is_set())
        if self._supervisor.running and not self._stopping:
            self._announce(f"Serving {self._settings.endpoint}")
        self._wait_until(lambda: self._stopping)

    def _serve_with_gateway(self, listener: socket.socket) -> None:
        # These imports are slow, so they come after the worker has been started.
        from stoker.gateway.server import GatewayServer
        from stoker.gateway.upstream import ids_only
        from stoker.gateway.worker_upstream import WorkerUpstream

        address = Address(paths.connectable_endpoint(self._settings.endpoint))
        if secret := self._settings.secret_key:
            server_key = zmq.curve_public(secret.encode()).decode()
            address = Address(address.endpoint, server_key, self._gateway_keys[1])
        connection = Connection([address], self._config.http.worker_timeout_seconds)
        models = self._supervisor.models
        upstream = WorkerUpstream(connection, ids_only(models), self._config.http.allow_downloads)

        def on_tick() -> None:
            nonlocal models
            if models is not self._supervisor.models:
                upstream.set_models(ids_only(models := self._supervisor.models))
            self._update()
            if self._supervisor.failure:
                connection.shut_down(self._supervisor.failure)

        server = GatewayServer(listener, self._config, upstream, self._notifier, on_tick)
        self._reloader.subscribers.append(server.reload_keys)
        try:
            if not self._stopping:
                server.serve_until_stopped(self._announce)
        finally:
            connection.shut_down(AbortedError("The gateway has stopped"))
            self._stopping = True
            self._handle_stop_signals()  # The server replaced the handlers.
            self._skip_drain |= server.skip_drain.is_set()

    def _drain(self) -> None:
        self._notifier.stopping()
        self._supervisor.drain()
        self._wait_until(lambda: self._skip_drain)
        self._supervisor.stop()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Handle signals and supervisor events until the condition holds or the supervisor ends."""
        while self._supervisor.running and not condition():
            with suppress(Empty):  # On Windows, Ctrl-C cannot interrupt a wait with no timeout.
                self._wakeups.get(timeout=1)
            self._update()

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _request_upgrade(self, *_: object) -> None:
        self._upgrade_requested = True
        self._wake()

    def _update(self) -> None:
        self._reloader.reload_if_requested()
        if self._upgrade_requested:
            self._upgrade_requested = False
            self._supervisor.upgrade()
        if self._supervisor.ready.is_set():
            self._notifier.ready()
        if self._supervisor.healthy:
            self._notifier.healthy()

    def _handle_stop_signals(self) -> None:
        def stop(*_: object) -> None:
            """The first signal starts a drain, and the second ends it."""
            self._stopping, self._skip_drain = True, self._stopping
            self._wake()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)

    def _with_clients(self, settings: WorkerSettings, public_keys: list[str]) -> WorkerSettings:
        allowed = [*public_keys, *self._gateway_keys[:1]]
        return msgspec.structs.replace(settings, allowed_clients=allowed)

    def _reconfigure_worker(self, config: Config) -> None:
        """No fault in another setting may block the revocation of a key."""
        allowed, operators = config.client_keys(reloading=True)
        running = self._settings
        if running.secret_key and not allowed:
            log.warning("The allow-list is empty, so every ZeroMQ client is refused")
        settings = msgspec.structs.replace(running, models=config.models)
        try:
            new = config.for_own_worker(running.endpoint, Path(running.home))
        except ConfigError as error:
            log.error("Only the keys and the models are reloaded: %s", error)
        else:
            limits = {name: getattr(running.limits, name) for name in _GATEWAY_LIMITS}
            settings = msgspec.structs.replace(
                new,
                secret_key=running.secret_key,
                insecure=running.insecure,
                log_level=running.log_level,
                log_format=running.log_format,
                limits=msgspec.structs.replace(new.limits, **limits),
            )
        settings = msgspec.structs.replace(settings, operators=operators)
        self._settings = self._with_clients(settings, allowed)
        self._supervisor.reconfigure(self._settings)


def check_config(config: Config) -> None:
    """Raise `ConfigError` for any fault that shows without binding a socket or loading a model."""
    # Only the engine can check models and plugins, so a worker is started for that alone.
    settings = msgspec.structs.replace(_worker_settings(config), check_only=True)
    arguments, environment = worker_command(settings)
    worker = subprocess.run(arguments, env=environment, capture_output=True)
    if worker.returncode:
        lines = worker.stderr.decode(errors="replace").splitlines()
        raise ConfigError(lines[-1] if lines else f"The check ended with code {worker.returncode}")


def _worker_settings(config: Config) -> WorkerSettings:
    """Check the service's addresses, and return the settings for its worker."""
    settings = config.for_worker(config.endpoint, paths.find_home(), supervised=True)
    check_endpoint(settings)
    if config.endpoint.startswith("tcp://") and config.endpoint.endswith((":*", ":0")):
        raise ConfigError(f"Cannot serve at {config.endpoint}: each new worker needs the same port")
    if config.http.address:
        check_listener(config)
    return settings
