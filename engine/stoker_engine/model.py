"""A loaded model: its weights and context, and what is built once for them."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from stoker_engine.backend.context import Context
from stoker_engine.backend.fitting import DEFAULT_CONTEXT, fit_context
from stoker_engine.backend.weights import Weights
from stoker_engine.grammar.compiler import Grammars
from stoker_engine.host import FreeCores, usable_cores
from stoker_engine.prompt.prompter import Prompter
from stoker_engine.scheduling.pace import Pace
from stoker_engine.scheduling.scheduler import Scheduler
from stoker_engine.store.files import ModelFiles
from stoker_protocol.options import ChatOptions
from stoker_protocol.results import ModelInfo

_BYTES_PER_THREAD = 4 * 2**20  # With less to do than this, a thread only waits for the others.
_EXACT = ("devices", "tensor_split", "flash_attention", "kv_cache_type")
LOAD_OPTIONS = ("context_window_size", "gpu_layers", *_EXACT)


class Model:
    """`context`, `scheduler` and `pace` belong to the decode thread. The rest never changes."""

    def __init__(
        self,
        files: ModelFiles,
        options: ChatOptions,
        threads: int | None,
        keep_going: Callable[[float], bool],
    ) -> None:
        with ExitStack() as stack:
            self._weights = weights = Weights(files.paths, options, keep_going)
            stack.callback(weights.close)
            self._free_cores = None if threads else FreeCores()
            self._threads = threads = threads or min(
                usable_cores(), weights.size // _BYTES_PER_THREAD + 1
            )
            self.context, self.context_size = fit_context(
                weights, options.context_window_size, threads
            )
            stack.callback(self.context.close)
            self.files = files
            self.vocabulary = weights.vocabulary
            self.prompter = Prompter(weights.vocabulary, weights.chat_template)
            self.grammars = Grammars(weights.vocabulary)
            self.scheduler = Scheduler(self.context)
            self.pace = Pace(_warm_up(self.context))
            self.close = stack.pop_all().close
        self.options = options
        # The digest only samples the files, so their times guard against an edit that it misses.
        content = (files.digest, files.modified)
        layout = (self.context.cache_type, options.flash_attention, weights.device)
        self.state_format = repr((*content, *layout, self.context.version))
        """What a saved state must have in common with this model, to be restored into it."""
        self._natural_size = min(weights.trained_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)

    def share_cores(self, *, rested: bool) -> None:
        """Unless the operator chose a number of threads, use no more than there are free cores."""
        if self._free_cores and self._threads > 1:
            self.context.use_threads(min(self._threads, self._free_cores.count(rested=rested)))

    def satisfies(self, options: ChatOptions) -> bool:
        """Whether a request with these options can use this model as it is."""
        if options.context_window_size is not None:
            large_enough = options.context_window_size <= self.context_size
        else:
            was_default = self.options.context_window_size is None
            large_enough = was_default or self.context_size >= self._natural_size
        layers = (None, self.options.gpu_layers, self._weights.gpu_layers)
        placed = options.gpu_layers in layers or not self._weights.has_gpu
        same = all(getattr(options, name) in (None, getattr(self.options, name)) for name in _EXACT)
        return large_enough and placed and same

    def describe(self, name: str, options: ChatOptions | None = None) -> ModelInfo:
        """What a caller with these options gets. With none, what is loaded."""
        weights, warnings = self._weights, []
        size = self.context_size
        if options is not None:
            size = options.context_window_size or min(size, self._natural_size)
            if missing := weights.why_no_gpu(options.gpu_layers):
                warnings.append(f"A GPU was wanted, but {missing}. The model runs on the CPU.")
            if options.gpu_layers is None and 0 < weights.gpu_layers < weights.layers:
                warnings.append(
                    f"Only {weights.gpu_layers} of {weights.layers} layers are on the GPU."
                )
            if options.context_window_size is None and size < self._natural_size:
                warnings.append(f"The context is lowered to {size} tokens, to fit in memory.")
            if size > weights.trained_context > 0:
                warnings.append(f"The model was trained on {weights.trained_context} tokens only.")
        digest = self.files.digest
        return ModelInfo(name, digest, size, weights.device, weights.gpu_layers, warnings)


def _warm_up(context: Context) -> float:
    """The first step pages in weights and compiles kernels. Keep that out of the decode loop."""
    began = time.perf_counter()
    context.decode([(0, 0, [0], 1)])
    context.cut(0, 0)
    return time.perf_counter() - began
