"""Chooses the GPUs for a model, and how many of its layers they have room for."""

from dataclasses import dataclass

from stoker_engine.backend.devices import Gpu
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import ChatOptions

_RESERVED = 2**30  # On each GPU, for compute buffers and the driver.
_LEAST_CONTEXT = 4096  # Beyond this, a layer on the GPU is worth more than a longer context.
_CONTEXT_SLACK = 1.25


@dataclass(frozen=True)
class Shape:
    weight_bytes: int
    layers: int
    """With the output layer."""
    cache_bytes_per_token: int
    trained_context: int = 0


def choose_gpus(found: list[Gpu], options: ChatOptions) -> list[Gpu]:
    by_name = {gpu.name: gpu for gpu in found}
    if unknown := [name for name in options.devices or [] if name not in by_name]:
        message = f"There is no GPU {unknown[0]!r}. The GPUs are: {', '.join(by_name) or 'none'}"
        raise InvalidRequestError(message, param="devices", available=list(by_name))
    # Like llama.cpp, take an integrated GPU only by name, or where there is no other.
    usual = [gpu for gpu in found if not gpu.integrated] or found
    chosen = [by_name[name] for name in dict.fromkeys(options.devices or ())] or usual
    if options.tensor_split and len(options.tensor_split) != len(chosen):
        message = f"`tensor_split` has {len(options.tensor_split)} shares for {len(chosen)} GPUs"
        raise InvalidRequestError(message, param="tensor_split")
    return chosen


def layers_that_fit(shape: Shape, gpus: list[Gpu], options: ChatOptions) -> int:
    """A layer takes its weights, and its part of the context's memory."""
    rooms = [max(gpu.free_bytes - _RESERVED, 0) for gpu in gpus]
    room = float(sum(rooms))
    if split := options.tensor_split:  # The GPU that fills first sets the limit.
        room = min(r * sum(split) / share for r, share in zip(rooms, split, strict=True) if share)
    context = (options.context_window_size or _LEAST_CONTEXT) * _CONTEXT_SLACK
    per_layer = (shape.weight_bytes + context * shape.cache_bytes_per_token) / shape.layers
    return min(int(room / per_layer), shape.layers)
