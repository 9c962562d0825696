"""The base class of loaded models, and the model that generates text."""

import time
from contextlib import ExitStack, closing

from stoker_engine.backend.context import BatchEntry, LlamaContext
from stoker_engine.backend.devices import find_gpus, gpu_backends
from stoker_engine.backend.draft_model import draft_options, draft_placement, draft_shape
from stoker_engine.backend.fitting import Fit
from stoker_engine.backend.lazy_memory import install_lazy_buffers
from stoker_engine.backend.mtp import MtpContext
from stoker_engine.backend.vocabulary import read_metadata_group
from stoker_engine.backend.weights import Weights
from stoker_engine.grammar.compiler import GrammarCompiler
from stoker_engine.models.draft_model import DraftModel
from stoker_engine.models.facts import text_capabilities
from stoker_engine.models.mtp_drafter import MtpDrafter
from stoker_engine.models.sampling_defaults import SAMPLING_PREFIX, read_sampling_defaults
from stoker_engine.prompt.builder import PromptBuilder
from stoker_engine.prompt.cache_miss import CacheMissExplainer
from stoker_engine.prompt.images import ImageEncoder
from stoker_engine.runtime.host import FreeCores, available_memory, usable_cores
from stoker_engine.runtime.huge_pages import collapse_files
from stoker_engine.scheduling.cost_model import StepCostModel
from stoker_engine.scheduling.drafting import DraftCostModel
from stoker_engine.scheduling.model_proposer import Drafter, ModelProposer
from stoker_engine.scheduling.scheduler import Scheduler
from stoker_engine.store.files import ModelFiles
from stoker_protocol.options import ChatOptions, ModelType
from stoker_protocol.results import Capability, ModelInfo

# A model gets one thread for this many bytes of weights. More would only wait for each other.
_BYTES_PER_THREAD = 4 * 2**20
_EXACT_OPTIONS = (
    "devices",
    "tensor_split",
    "cpu_expert_layers",
    "flash_attention",
    "kv_cache_type",
    "image_max_tokens",
    "draft_model",
)
LOAD_OPTIONS = ("context_window_size", "gpu_layers", "mtp", *_EXACT_OPTIONS)


class LoadedModel:
    """A loaded model of any type, with the properties that the pool needs."""

    type: ModelType
    description = "a model that generates text"
    """What error messages call a model of this class."""

    def __init__(self, files: ModelFiles, weights: Weights, fit: Fit, threads: int | None) -> None:
        self.files, self.options, self.vocabulary = files, weights.options, weights.vocabulary
        self.plan, self.context_size = fit.plan, fit.plan.context_size
        self.memory_bytes = sum(use.resident_bytes for use in fit.plan.devices)
        self.only_embeds = weights.embeds
        self._weights = weights
        self._threads = threads or _useful_threads(weights)
        self._default_size = fit.default_context
        self._has_gpu = bool(find_gpus())
        self._warnings = [*weights.adapters.warnings]
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()
        self._weights.close()

    @property
    def is_shareable(self) -> bool:
        """Whether another process can load it with no copy of any weights, and no KV memory."""
        is_plain = not (self.files.projector or self.files.adapters or self.options.draft_model)
        is_lazy = install_lazy_buffers() is not None
        return is_plain and is_lazy and self._weights.is_mapped and not self._has_gpu

    def satisfies(self, options: ChatOptions) -> bool:
        """Whether a request with these options can use this model without a reload."""
        if options.context_window_size is not None:
            large_enough = options.context_window_size <= self.context_size
        else:
            was_default = self.options.context_window_size is None
            large_enough = was_default or self.context_size >= self._default_size
        layers = (None, self.options.gpu_layers, self._weights.gpu_layers)
        same_placement = options.gpu_layers in layers or not self._has_gpu
        same_options = all(
            getattr(options, name) in (None, getattr(self.options, name)) for name in _EXACT_OPTIONS
        )
        same_head = options.mtp in (None, self.options.mtp, self.plan.mtp)
        matches = large_enough and same_placement and same_options and same_head
        return matches and not self._is_degraded_for(options)

    def is_outgrown_by(self, options: ChatOptions) -> bool:
        """Whether a load with these options would differ from this only in a larger context."""
        others = (name for name in LOAD_OPTIONS if name != "context_window_size")
        same = all(getattr(options, name) == getattr(self.options, name) for name in others)
        return same and (options.context_window_size or 0) > self.context_size

    def inherit_default_size(self, old: "LoadedModel") -> None:
        """Serve the requests that name no context size as `old` did, even if it had too little."""
        self._default_size = old._default_size
        if old.options.context_window_size is None:
            self._default_size = min(old._default_size, old.context_size)

    def _is_degraded_for(self, options: ChatOptions) -> bool:
        """Whether the model was loaded with a trade-off that these options do not ask for.

        One client's choice to save memory or time must not affect another client.
        """
        loaded = self.options
        degraded = {
            "image_max_tokens": self.type == "VLM" and loaded.image_max_tokens is not None,
            "kv_cache_type": (loaded.kv_cache_type or "").startswith("q"),
            "gpu_layers": self._has_gpu and loaded.gpu_layers == 0,
            "cpu_expert_layers": bool(loaded.cpu_expert_layers and self.plan.cpu_expert_layers),
        }
        return any(
            is_degraded and getattr(options, name) is None for name, is_degraded in degraded.items()
        )

    def context_size_for(self, options: ChatOptions) -> int:
        return options.context_window_size or min(self.context_size, self._default_size)

    def describe(self, name: str, options: ChatOptions | None = None) -> ModelInfo:
        """Describe the model as a caller with these options gets it, or else as it is loaded."""
        weights = self._weights
        size = self.context_size_for(options) if options else self.context_size
        return ModelInfo(
            name,
            self.files.digest,
            size,
            weights.device,
            weights.gpu_layers,
            self._warnings_for(options, size) if options else [],
            self.type,
            self.memory_bytes,
            plan=self.plan,
            details=weights.details,
        )

    def capabilities(self, options: ChatOptions) -> list[Capability]:
        """What a caller with these options can do. This may render the chat template."""
        return ["embeddings"]

    def _warnings_for(self, options: ChatOptions, size: int) -> list[str]:
        weights, warnings = self._weights, [*self._warnings]
        if reason := self._why_no_gpu(options.gpu_layers):
            warnings.append(f"A GPU was wanted, but {reason}. The model runs on the CPU.")
        if options.gpu_layers is None and 0 < weights.gpu_layers < weights.layers:
            warnings.append(f"Only {weights.gpu_layers} of {weights.layers} layers are on the GPU.")
        if options.cpu_expert_layers is None and (count := self.plan.cpu_expert_layers):
            warnings.append(f"The experts of {count} of {weights.layers - 1} layers are in RAM.")
        if options.context_window_size is None and size < self._default_size:
            warnings.append(f"The context is lowered to {size} tokens, to fit in memory.")
        if size > weights.trained_context > 0:
            warnings.append(f"The model was trained on {weights.trained_context} tokens only.")
        return warnings

    def _why_no_gpu(self, gpu_layers: int | None) -> str | None:
        """Explain why no layer is on a GPU. None if one is, or if the caller wants no GPU."""
        wanted = self._has_gpu or bool(gpu_backends()) if gpu_layers is None else gpu_layers != 0
        if not wanted or self._weights.gpu_layers:
            return None
        if self._has_gpu:
            cpu_only = self.options.gpu_layers == 0
            return "this model is loaded without one" if cpu_only else "its memory is full"
        return "none was found" if gpu_backends() else "llama.cpp was built without GPU support"


class GenerativeModel(LoadedModel):
    """A model that generates text.

    Only the decode thread may use `context`, `scheduler` and the cost models.
    """

    def __init__(self, files: ModelFiles, weights: Weights, fit: Fit, threads: int | None) -> None:
        super().__init__(files, weights, fit, threads)
        options = weights.options
        self._free_cores = None if threads else FreeCores()
        with self._resources as resources:
            self.context = LlamaContext(weights, fit.shape, self._threads)
            resources.callback(self.context.close)
            self.image_encoder = ImageEncoder(
                files.projector, weights, threads or usable_cores(), self.context.max_batch
            )
            resources.callback(self.image_encoder.close)
            drafter = self._open_drafter(fit, threads)
            self.scheduler = Scheduler(self.context, ModelProposer(drafter) if drafter else None)
            is_split = 0 < weights.gpu_layers < weights.layers or fit.plan.cpu_expert_layers > 0
            self.cost_model = StepCostModel(_warm_up(self.context), expect_fixed_cost=is_split)
            self._resources = resources.pop_all()
        self.type = "VLM" if self.image_encoder.available else "LLM"
        self._warnings += filter(None, [self.image_encoder.load_error])
        self.prompt_builder = PromptBuilder(
            weights.vocabulary, weights.chat_template, self.image_encoder
        )
        self.cache_misses = CacheMissExplainer()
        self.grammar_compiler = GrammarCompiler(weights.vocabulary)
        metadata = read_metadata_group(weights.handle, SAMPLING_PREFIX)
        self.sampling, sampling_warnings = read_sampling_defaults(metadata)
        self._warnings += sampling_warnings
        self.draft_costs = DraftCostModel(recurrent=weights.recurrent)
        content = (files.digest, options.image_max_tokens)
        layout = (self.context.cache_type, options.flash_attention, weights.device)
        self.state_format = repr((*content, *layout, self.context.version))
        """A saved KV state can be restored only into a model that has the same value here."""
        has_room = self.context.on_cpu and weights.size < available_memory() // 2
        self.idle_work = collapse_files(files.paths if has_room else ())
        """The decode thread advances this while it has nothing else to do."""

    def describe(self, name: str, options: ChatOptions | None = None) -> ModelInfo:
        info = super().describe(name, options)
        info.sampling = self.sampling.overridden_by(options) if options else self.sampling
        return info

    def capabilities(self, options: ChatOptions) -> list[Capability]:
        vision = self.image_encoder.available
        return text_capabilities(self._weights, options.chat_template, vision=vision)

    def adjust_threads(self, *, was_idle: bool) -> None:
        """Use no more threads than there are free cores, unless the operator set the number."""
        if self._free_cores and self._threads > 1:
            self.context.use_threads(min(self._threads, self._free_cores.count(was_idle=was_idle)))

    def _open_drafter(self, fit: Fit, threads: int | None) -> Drafter | None:
        """Load the MTP head's context or the draft model, to be closed with this model."""
        keep = self._resources.enter_context
        if fit.plan.mtp:
            head = keep(closing(MtpContext(self._weights, fit.shape, self._threads)))
            return MtpDrafter(head, self.context)
        if not (self.options.draft_model and self.files.draft):
            return None
        options, placement = draft_options(self.options), draft_placement(fit.placement)
        weights = keep(closing(Weights(self.files.draft.paths, options, placement)))
        takes_memory = weights.recurrent or bool(weights.sliding_window)
        shape = draft_shape(fit.shape, slots_take_memory=takes_memory)
        return DraftModel(
            keep(closing(LlamaContext(weights, shape, threads or _useful_threads(weights)))),
            self.context,
            vocabulary_size=weights.vocabulary.size,
            target_vocabulary_size=self.vocabulary.size,
            trained_context=weights.trained_context,
        )


def _useful_threads(weights: Weights) -> int:
    return int(min(usable_cores(), weights.size // _BYTES_PER_THREAD + 1))


def _warm_up(context: LlamaContext) -> float:
    """Run one step and return its duration in seconds.

    The first step pages in the weights and compiles kernels, which would stall the decode loop.
    """
    started_at = time.perf_counter()
    context.decode([BatchEntry(0, 0, [0], 1)])
    context.truncate(0, 0)
    return time.perf_counter() - started_at
