"""Checks LoRA adapters, loads them into a model, and applies them to its contexts."""

import os
import re
from ctypes import c_float
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as native

from stoker_engine.backend.gguf_header import (
    GGUF_TYPE_FLOAT32,
    read_header,
    read_string,
    read_tensor_sizes,
)
from stoker_engine.backend.native_log import capture_log
from stoker_engine.backend.vocabulary import read_metadata
from stoker_protocol.errors import ModelLoadError


class LoadedAdapters:
    """A model's LoRA adapters. llama.cpp frees them with the model."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        self._scales: list[float] = []
        self.warnings: list[str] = []

    def load(self, model: native.llama_model_p, path: Path, scale: float) -> None:
        """Add an adapter. A context is sized for the adapters that exist when it is created."""
        tensors = inspect_adapter(model, path)
        with capture_log() as captured:
            handle = native.llama_adapter_lora_init(model, os.fsencode(path))
        if not handle:
            reason = captured.reason.removeprefix("failed to apply lora adapter: ")
            if re.search("file bounds|end of file", reason):
                reason = f"the file is truncated or damaged ({reason})"
            raise _refusal(path, reason, **captured.details)
        self._handles.append(handle)
        self._scales.append(scale)
        if any(name.endswith("_norm.weight") for name in tensors):
            self.warnings.append(f"llama.cpp ignores the norm tensors in the adapter {path.name}.")

    def apply(self, context: native.llama_context_p) -> None:
        if count := len(self._handles):
            handles: Any = (native.llama_adapter_lora_p_ctypes * count)(*self._handles)
            native.llama_set_adapters_lora(
                context, handles, count, (c_float * count)(*self._scales)
            )


def inspect_adapter(model: native.llama_model_p, path: Path) -> dict[str, int]:
    """Check an adapter's header against a model, and return the bytes of each of its tensors.

    llama.cpp aborts the process if one of these keys has the wrong type.
    """
    try:
        tensors = read_tensor_sizes([path])
    except ModelLoadError:
        raise _refusal(path, "its header is truncated or damaged") from None
    if (read_string(path, "general.type"), read_string(path, "adapter.type")) != (
        "adapter",
        "lora",
    ):
        raise _refusal(path, "it is a GGUF file, but not a LoRA adapter")
    architecture = read_string(path, "general.architecture")
    if architecture != (expected := read_metadata(model, "general.architecture")):
        raise _refusal(path, f"it is for the architecture {architecture}, not {expected}")
    types = read_header(path).value_types
    if types.get("adapter.lora.alpha") not in (None, GGUF_TYPE_FLOAT32):
        raise _refusal(path, "its `adapter.lora.alpha` is not a float32")
    if "adapter.alora.invocation_tokens" in types:
        raise _refusal(path, "it is an activated LoRA, which applies to only part of a prompt")
    if not any(name.endswith(".lora_a") for name in tensors):
        raise _refusal(path, "it has no LoRA tensors")
    return tensors


def _refusal(path: Path, reason: str, **details: Any) -> ModelLoadError:
    return ModelLoadError(f"Cannot use the LoRA adapter {path}: {reason}", **details)
