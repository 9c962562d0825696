"""Copies a checkpoint's sampling defaults to `general.sampling.*`, like llama.cpp's converter."""

from typing import Annotated, Any

import msgspec
from gguf import GGUFValueType, GGUFWriter

from stoker_engine.runtime.logs import log
from stoker_engine.store.importer.checkpoint import Checkpoint

_FLOAT = (Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)], GGUFValueType.FLOAT32)
_INTEGER = (Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)], GGUFValueType.INT32)
_TYPES: dict[str, tuple[Any, GGUFValueType]] = {
    "sequence": (str, GGUFValueType.STRING),
    "top_k": _INTEGER,
    "top_p": _FLOAT,
    "min_p": _FLOAT,
    "xtc_probability": _FLOAT,
    "xtc_threshold": _FLOAT,
    "temp": _FLOAT,
    "penalty_last_n": _INTEGER,
    "penalty_repeat": _FLOAT,
    "mirostat": _INTEGER,
    "mirostat_tau": _FLOAT,
    "mirostat_eta": _FLOAT,
}
_TRANSFORMERS_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def write_sampling_defaults(writer: GGUFWriter, checkpoint: Checkpoint) -> None:
    """A value of the wrong type is left out with a warning, since the model works without it."""
    config = checkpoint.read("generation_config.json", dict[str, Any], {})
    for key, (kind, gguf_type) in _TYPES.items():
        name = key if key in config else _TRANSFORMERS_NAMES.get(key, key)
        if config.get(name) is not None:
            try:
                value = msgspec.convert(config[name], kind, strict=False)
                writer.add_key_value(f"general.sampling.{key}", value, gguf_type)
            except msgspec.ValidationError as cause:
                log.warning("Ignoring `%s` in generation_config.json: %s", name, cause)
