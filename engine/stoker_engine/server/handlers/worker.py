"""Handlers about the worker itself: its heartbeat, status, plugins, requests and suspensions."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from stoker_engine.backend import devices
from stoker_engine.runtime.host import available_memory
from stoker_engine.runtime.logs import log
from stoker_engine.server.context import REPLY_LATER, RequestContext, ServerState
from stoker_engine.server.session import Session
from stoker_protocol import messages as m
from stoker_protocol.errors import InvalidRequestError, PluginError, StreamNotFoundError
from stoker_protocol.options import LogLevel
from stoker_protocol.results import PROTOCOL_VERSION, HeartbeatInfo, OpenRequest, Status, Suspension


def keep_alive(context: RequestContext[m.KeepAliveParams | None]) -> None:
    server, limits = context.server, context.server.settings.limits
    last_worker_id = context.params.last_worker_id if context.params else None
    info = HeartbeatInfo(
        PROTOCOL_VERSION,
        server.worker_id,
        limits.lease_seconds,
        limits.max_frame_bytes,
        draining=server.draining,
        last_worker_stopped=last_worker_id in server.exit_log.stopped_workers,
        suspensions=server.suspensions.active,
    )
    context.request.respond(m.Heartbeat(context.request.uuid, info))


def close_client(context: RequestContext[None]) -> None:
    context.server.sessions.end(context.session)


def set_log_level(context: RequestContext[LogLevel]) -> None:
    context.session.log_level = context.params
    context.server.sessions.update_log_level()


def get_status(context: RequestContext[None]) -> Status:
    server, suspensions = context.server, context.server.suspensions.active
    return Status(
        pid=os.getpid(),
        worker_id=server.worker_id,
        device=server.device,
        gpu_backends=server.gpu_backends,
        models=server.pool.describe(),
        memory_budget=server.pool.budget.bytes,
        catalogue=list(server.catalogue.entries),
        ready=server.models_loaded and not (server.stalled or server.draining or suspensions),
        clients=len(server.sessions),
        streams=sum(
            len(each.open_streams) for each in (*server.sessions, *server.answers.sessions)
        ),
        queue=server.decode_loop.queue_status(),
        counters=server.decode_loop.counters,
        suspensions=suspensions,
        standby_pid=server.standby_pid,
    )


def get_gpu_vendor(_: RequestContext[None]) -> str:
    return devices.vendor(devices.find_gpus())


def get_max_buffer_size(_: RequestContext[None]) -> int:
    return max(map(devices.largest_buffer, devices.find_gpus()), default=0) or available_memory()


async def call_plugin(context: RequestContext[m.CustomParams]) -> object:
    name, argument = context.params.request_name, context.params.request_message
    result = await context.server.plugins.handle(name, argument, context.session.plugin_threads)
    try:  # A plugin must work for clients of either encoding.
        msgspec.msgpack.encode(result), msgspec.json.encode(result)
    except (TypeError, ValueError, OverflowError, RecursionError) as cause:
        raise PluginError(f"The handler {name} returned what cannot be sent: {cause}") from None
    return result


def suspend(context: RequestContext[m.SuspendParams]) -> object:
    """A worker that has used the device exits instead of replying, and the next one replies."""
    (suspensions := context.server.suspensions).begin(context.params)
    return None if suspensions.device_is_free else REPLY_LATER


def hold_suspension(context: RequestContext[m.SuspendParams]) -> object:
    context.server.suspensions.begin(context.params, holder=context.request)
    return REPLY_LATER


def resume(context: RequestContext[m.ResumeParams | None]) -> list[Suspension]:
    return context.server.suspensions.end(context.params.suspension_id if context.params else None)


def list_requests(context: RequestContext[None]) -> list[OpenRequest]:
    requests = [request for request, _ in _open_requests(context.server)]
    return sorted(requests, key=lambda request: -request.age_seconds)


def cancel_request(context: RequestContext[m.CancelParams]) -> OpenRequest:
    """`requestId` is a request's uuid, or any prefix of `uuid@client`."""
    prefix = context.params.request_id
    matches = [
        each for each in _open_requests(context.server) if each[0].full_id.startswith(prefix)
    ]
    matches = [each for each in matches if each[0].id == prefix] or matches
    if not matches:
        raise StreamNotFoundError(f"No open request has the id {prefix}")
    if len(matches) > 1:
        ids = [request.full_id for request, _ in matches]
        message = f"{len(ids)} open requests match {prefix}, such as {ids[0]} and {ids[1]}"
        raise InvalidRequestError(message, param="requestId", matches=ids)
    [(request, cancel)] = matches
    log.info("%s: cancelled by the owner", request.id)
    cancel()
    return request


def _cancel(server: ServerState, session: Session, uuid: str) -> None:
    server.cancelled.append((session.key, uuid))
    session.interrupt(uuid)


def _label(client: str) -> str:
    return f"{zlib.crc32(client.encode()):08x}"


def _open_requests(server: ServerState) -> Iterator[tuple[OpenRequest, Callable[[], object]]]:
    """Yield each request with the function that cancels it."""
    now = time.monotonic()
    for session in server.sessions:
        client = _label(repr(session.key))
        for context in (each for each in session.queued if not each.finished):
            request, stream = context.request, context.stream
            described = OpenRequest(
                id=request.uuid,
                client=client,
                kind=str(request.message.__struct_config__.tag),
                model_id=_model_name(context),
                age_seconds=now - request.received,
                tokens=stream.token_count if stream else 0,
            )
            yield described, partial(_cancel, server, session, request.uuid)
    for run in server.answers.runs:
        answer = run.entry.answer
        described = OpenRequest(
            id=f"durable-{answer.id}",  # A request that reads the answer may have the plain id.
            client=_label(run.entry.client),
            kind="durable",
            model_id=answer.model_id,
            age_seconds=max(time.time() - answer.created, 0),
            tokens=answer.tokens,
        )
        yield described, partial(server.answers.cancel_soon, run.entry)


def _model_name(context: RequestContext[Any]) -> str | None:
    if isinstance(context.params, m.ReloadParams):
        return ", ".join(context.params.names)
    if context.deferred_start and context.default_model:
        return context.default_model.name
    return context.model.name if hasattr(context, "model") else None
