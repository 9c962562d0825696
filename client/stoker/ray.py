"""Stoker on Ray Serve: `serve run stoker.ray:build model=MODEL`."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker.config.file import read_config
from stoker_protocol.errors import ConfigError
from stoker_protocol.options import Positive

try:
    from ray import serve
    from ray.serve.config import RequestRouterConfig
except ImportError as cause:
    raise ImportError("stoker.ray needs the `ray` extra: pip install '.[ray]'") from cause

from stoker.cluster.ingress import Ingress
from stoker.cluster.replica import Replica

__all__ = ["build"]

_SESSION_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class _Arguments(Struct, forbid_unknown_fields=True):
    """The arguments of `build`, from `serve run` or from Serve's YAML."""

    model: str | None = None
    config: str | dict[str, Any] | None = None
    gpus: Annotated[float, Meta(ge=0)] = 0
    cpus: Positive = 1
    min_replicas: Positive = 1
    max_replicas: Positive = 1
    streams: Positive = 32
    ingresses: Positive = 1


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the Serve application. docs/cluster.md describes the arguments."""
    try:
        given = msgspec.convert(dict(arguments), _Arguments, strict=False)
    except msgspec.ValidationError as cause:
        raise ConfigError(f"In the arguments: {cause}") from None
    config = read_config(given.config)
    config.add_models(list(filter(None, [given.model])))
    if not config.models:
        raise ConfigError("Name a model, with `model` or in the `config`")
    config.threads = config.threads or given.cpus
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_gpus": given.gpus, "num_cpus": given.cpus},
        max_ongoing_requests=given.streams,
        max_queued_requests=config.limits.max_queue,
        graceful_shutdown_timeout_s=max(config.drain_seconds, 1),
        health_check_period_s=2,
        request_router_config=RequestRouterConfig(request_router_class=_SESSION_ROUTER),
        autoscaling_config={
            "min_replicas": given.min_replicas,
            "max_replicas": max(given.min_replicas, given.max_replicas),
            "target_ongoing_requests": given.streams / 2,
        },
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        num_replicas=given.ingresses,
        max_replicas_per_node=1 if config.http.address else None,
        ray_actor_options={"num_cpus": 0},
        # Above `max_queue`, so that the gateway answers with a 429 before Ray queues a request.
        max_ongoing_requests=2 * config.limits.max_queue,
        graceful_shutdown_timeout_s=max(config.http.drain_seconds, 1),
    )
    return ingress.bind(replicas.bind(config), config)
