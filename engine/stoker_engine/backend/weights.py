"""A model's weights, loaded onto whatever devices there are.

Asks which tensors a model's files hold. The binding does not wrap ggml's GGUF reader.
"""

import ctypes
import os
import re
import statistics
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char_p, c_float, c_void_p
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import (
    ModelShape,
    call_ggml,
    choose_gpus,
    describe,
    find_gpus,
    gpu_backends,
    layers_that_fit,
)
from stoker_engine.backend.native_log import CapturedLog, capture_log
from stoker_engine.backend.vocabulary import Vocabulary, metadata, own_normalising
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

_FTYPE_GUESSED = 1024
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_HEADS = ("cls.weight", "cls.output.weight")
# These families' embedders have such a tensor too, as a projection or a remnant of pretraining.
_NO_CLASSIFIER = {"modern-bert": _HEADS[0], "neo-bert": _HEADS[0], "qwen35": _HEADS[1]}


class Weights:
    def __init__(
        self, paths: Sequence[Path], options: ChatOptions, keep_going: Callable[[float], bool]
    ) -> None:
        """Load. `keep_going` hears of progress from 0 to 1, and returns false to give up."""
        gpus = choose_gpus(find_gpus(), options)
        params = native.llama_model_default_params()
        params.progress_callback = native.llama_progress_callback(lambda done, _: keep_going(done))
        params.n_gpu_layers = -1 if options.gpu_layers is None else options.gpu_layers
        if gpus and options.gpu_layers is None:
            params.n_gpu_layers = layers_that_fit(read_shape(paths, options), gpus, options)
        devices = (c_void_p * (len(gpus) + 1))(*(gpu.address for gpu in gpus))
        if options.devices or options.tensor_split:
            params.devices = addressof(devices)
        if options.tensor_split:
            params.tensor_split = (c_float * native.llama_max_devices())(*options.tensor_split)
        params.kv_overrides = overrides = own_normalising()
        handle, heard = _load(paths, params)
        self.handle, self.options = handle, options
        self._params = (params, devices, overrides)  # llama.cpp keeps pointers into these.
        if native.llama_model_has_encoder(handle) or native.llama_model_is_diffusion(handle):
            self.close()
            raise ModelLoadError(f"{paths[0]} is not a model that generates text left to right")
        try:
            _refuse_classifier(handle, paths)
        except ModelLoadError:
            self.close()
            raise

        offloaded = re.search(r"offloaded (\d+)/\d+ layers to GPU", heard.text)
        self.gpu_layers = int(offloaded[1]) if offloaded and gpus else 0
        self.size = native.llama_model_size(handle)
        self.layers = native.llama_model_n_layer(handle) + 1
        used = [gpu for gpu in gpus if re.search(rf"\s{gpu.name}\S* model buffer size", heard.text)]
        self.device = describe(used)
        self.has_gpu = bool(gpus)

        self.vocabulary = Vocabulary(handle)
        template = native.llama_model_chat_template(handle, None)
        self.chat_template = template.decode(errors="replace") if template else None
        self.trained_context = native.llama_model_n_ctx_train(handle)
        self.window = native.llama_model_n_swa(handle)
        self.recurrent = any(
            test(handle) for test in (native.llama_model_is_recurrent, native.llama_model_is_hybrid)
        )
        self.float32 = native.llama_model_ftype(handle) & ~_FTYPE_GUESSED == 0
        self.embeds = _embeds(handle)
        mapped = re.findall(r"CPU_Mapped model buffer size = +([\d.]+) MiB", heard.text)
        self.mapped_bytes = int(sum(map(float, mapped)) * 2**20)

    def why_no_gpu(self, gpu_layers: int | None) -> str | None:
        """Why a caller who asks for `gpu_layers` has no GPU, if it wants one."""
        wanted = bool(gpu_backends()) if gpu_layers is None else gpu_layers != 0
        if not wanted or self.gpu_layers:
            return None
        if self.has_gpu:
            loaded_without = self.options.gpu_layers == 0
            return "this model is loaded without one" if loaded_without else "its memory is full"
        return "none was found" if gpu_backends() else "llama.cpp was built without GPU support"

    def close(self) -> None:
        native.llama_model_free(self.handle)


def _load(paths: Sequence[Path], params: Any) -> tuple[native.llama_model_p, CapturedLog]:
    names: Any = (c_char_p * len(paths))(*map(os.fsencode, paths))
    with capture_log() as heard:
        handle = native.llama_model_load_from_splits(names, len(paths), params)
    if handle:
        return handle, heard
    reason = heard.reason.removeprefix("error loading model: ")
    if re.search("failed to read|file bounds|end of file|remaining", reason):
        reason = f"the file is truncated or damaged ({reason})"
    elif "alloc" in reason and find_gpus():
        reason += ". A lower `gpu_layers` may fit"
    raise ModelLoadError(f"Cannot load {paths[0]}: {reason}")


def read_shape(paths: Sequence[Path], options: ChatOptions) -> ModelShape:
    """Read a model's dimensions, and none of its weights."""
    params = native.llama_model_default_params()
    params.no_alloc, params.load_mode, params.n_gpu_layers = True, native.LLAMA_LOAD_MODE_NONE, 0
    handle, heard = _load(paths, params)
    layers, weight_bytes = native.llama_model_n_layer(handle), native.llama_model_size(handle)
    trained, embeds = native.llama_model_n_ctx_train(handle), _embeds(handle)
    native.llama_model_free(handle)
    # llama.cpp logs the width of a token's keys and values: one number, or one for each layer.
    listed = re.findall(r"n_embd_[kv]_gqa += (.*)", heard.text)
    widths = [statistics.mean(map(int, re.findall(r"\d+", each))) for each in listed]
    per_token = sum(widths) * layers * _BYTES_PER_VALUE[options.kv_cache_type or "f16"]
    return ModelShape(weight_bytes, layers + 1, 0 if embeds else int(per_token), trained)


def _refuse_classifier(handle: native.llama_model_p, paths: Sequence[Path]) -> None:
    """Converters mark a reranker in different ways, and most leave its pooling type unset."""
    family = metadata(handle, "general.architecture")
    pooling = metadata(handle, f"{family}.pooling_type")
    has_labels = bool(native.llama_model_cls_label(handle, 0))
    heads = [each for each in _HEADS if has_labels or each != _NO_CLASSIFIER.get(family)]
    if pooling == str(native.LLAMA_POOLING_TYPE_RANK):
        mark = "the pooling type `rank`"
    elif (has_labels or _embeds(handle)) and (found := find_tensors(paths, heads)):
        mark = f"the classifier tensor `{min(found)}`"
    elif has_labels and pooling in ("", "0"):  # Some embedders, which pool, have a dummy label.
        mark = "classifier labels"
    else:
        return
    raise ModelLoadError(
        f"{paths[0]} is a reranker or classifier: it has {mark}. Such a model gives scores, not"
        " embeddings or text, and Stoker cannot serve it."
    )


def _embeds(handle: native.llama_model_p) -> bool:
    family = metadata(handle, "general.architecture")
    pools = metadata(handle, f"{family}.pooling_type") not in ("", "0")
    return pools or metadata(handle, f"{family}.attention.causal") == "false"


class _InitParams(ctypes.Structure):
    """The C struct `gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("ctx", ctypes.c_void_p))


def find_tensors(paths: Sequence[Path], names: Sequence[str]) -> set[str]:
    """Those of `names` that are in any of the files. Only the headers are read."""
    found = set()
    for path in paths:
        arguments = (os.fsencode(path), _InitParams(True, None))
        header = ctypes.c_void_p(call_ggml("gguf_init_from_file", ctypes.c_void_p, *arguments))
        if not header:
            raise ModelLoadError(f"Cannot read the header of {path}")
        for name in names:
            if call_ggml("gguf_find_tensor", ctypes.c_int64, header, name.encode()) >= 0:
                found.add(name)
        call_ggml("gguf_free", None, header)
    return found
