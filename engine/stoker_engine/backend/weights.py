"""A model's weights, loaded onto whatever devices there are."""

import os
import re
from collections.abc import Callable, Sequence
from ctypes import c_char_p
from pathlib import Path

from llama_cpp import llama_cpp as native

from stoker_engine.backend.devices import built_for_gpu, describe, find_gpus
from stoker_engine.backend.native_log import transcript
from stoker_engine.backend.vocabulary import Vocabulary
from stoker_protocol.errors import ModelLoadError

_FTYPE_GUESSED = 1024


class Weights:
    def __init__(
        self, paths: Sequence[Path], gpu_layers: int | None, keep_going: Callable[[float], bool]
    ) -> None:
        """Load. `keep_going` hears of progress from 0 to 1, and returns false to give up."""
        gpus = find_gpus()
        params = native.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        params.progress_callback = native.llama_progress_callback(lambda done, _: keep_going(done))
        names = (c_char_p * len(paths))(*map(os.fsencode, paths))
        with transcript() as heard:
            handle = native.llama_model_load_from_splits(names, len(paths), params)
        if not handle:
            raise ModelLoadError(f"Cannot load {paths[0]}: {_explain(heard.reason, bool(gpus))}")
        self.handle = handle
        if native.llama_model_has_encoder(handle) or native.llama_model_is_diffusion(handle):
            self.close()
            raise ModelLoadError(f"{paths[0]} is not a model that generates text left to right")

        offloaded = re.search(r"offloaded (\d+)/\d+ layers to GPU", heard.text)
        self.gpu_layers = int(offloaded[1]) if offloaded and gpus else 0
        used = [gpu for gpu in gpus if self.gpu_layers and f"device {gpu.name} (" in heard.text]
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
        mapped = re.findall(r"CPU_Mapped model buffer size = +([\d.]+) MiB", heard.text)
        self.mapped_bytes = int(sum(map(float, mapped)) * 2**20)

    def why_no_gpu(self, gpu_layers: int | None) -> str | None:
        """Why a caller who asks for `gpu_layers` has no GPU, if it wants one."""
        wanted = built_for_gpu() if gpu_layers is None else gpu_layers != 0
        if not wanted or self.gpu_layers:
            return None
        if self.has_gpu:
            return "this model is already loaded without one"
        return "none was found" if built_for_gpu() else "llama.cpp was built without GPU support"

    def close(self) -> None:
        native.llama_model_free(self.handle)


def _explain(reason: str, has_gpu: bool) -> str:
    reason = reason.removeprefix("error loading model: ")
    if re.search("failed to read|file bounds|end of file|remaining", reason):
        return f"the file is truncated or damaged ({reason})"
    return f"{reason}. A lower `gpu_layers` may fit" if has_gpu and "alloc" in reason else reason
