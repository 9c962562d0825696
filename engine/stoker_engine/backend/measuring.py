"""Measures the memory that a model needs, from a `no_alloc` model and context.

These are created like real ones but allocate nothing. llama.cpp's function that reports their
sizes has only C++ linkage, so the sizes are read from its log and from the GGUF header.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as native

from stoker_engine.backend.context import context_params, create_context
from stoker_engine.backend.draft_model import draft_placement, draft_shape
from stoker_engine.backend.fitting import (
    HOST,
    MIN_BATCH,
    ContextCost,
    ContextShape,
    LayerWeights,
    ModelSizes,
    Placement,
)
from stoker_engine.backend.gguf_header import read_header, read_string, read_tensor_sizes
from stoker_engine.backend.lora import inspect_adapter
from stoker_engine.backend.mtp import mtp_params
from stoker_engine.backend.weights import EXPERT_TENSORS, Weights
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

# These projectors' images attend both ways, so each must fit in one batch. The values are mtmd's
# default limits on an image's tokens.
_NON_CAUSAL_IMAGE_TOKENS = {
    "gemma3": 256,
    "gemma4v": 1120,
    "gemma4uv": 1120,
    "deepseek4v": 384,
    "sensenova_u1": 4096,
}
# Even a `no_alloc` context keeps a record for each cell, so larger ones are extrapolated.
_MAX_MEASURED_CELLS = 2**20
# Above this size, llama.cpp leaves this tensor on disk and reads only the rows that it needs.
_LAZY_TENSOR, _MIN_LAZY_BYTES = "per_layer_token_embd.weight", 4 * 2**30
_PROJECTOR_TYPE_KEYS = ("clip.projector_type", "clip.vision.projector_type")
# Each cache logs the layers that it holds, and then its total size.
_CACHE_LINE = re.compile(r"layer +(\d+): dev =|[:,] size = +([\d.]+) MiB")
_BUFFER_LINE = re.compile(r"(\S+) +(?:compute|output) buffer size = +([\d.]+) MiB")


@contextmanager
def measure_model(
    paths: Sequence[Path],
    projector: Path | None,
    options: ChatOptions,
    *,
    embeds: bool,
    adapters: Sequence[Path] = (),
    mtp: bool = False,
) -> Iterator[ModelSizes]:
    """Open a model for measuring. `embeds` says that it is wanted for embeddings in any case."""
    with closing(_Probe(paths, options, embeds=embeds, mtp=mtp)) as probe:
        weights, tensors = probe.weights, Counter(read_tensor_sizes(paths))
        # Adapters cannot be loaded without allocating them, so the probe's graph lacks them. They
        # keep about one more feed-forward activation in each compute buffer, as float32.
        probe.extra_bytes_per_token = 4 * weights.feed_forward_width if adapters else 0
        for path in adapters:  # An adapter's tensor is named after, and placed with, the model's.
            tensors.update(inspect_adapter(weights.handle, path))
        lazy_bytes = tensors.pop(_LAZY_TENSOR) if tensors[_LAZY_TENSOR] > _MIN_LAZY_BYTES else 0
        layers, input_bytes = _layer_weights(tensors, weights.layers)
        mtp_bytes = _mtp_bytes(tensors, weights.layers) if probe.mtp else 0
        layers[-1] = LayerWeights(layers[-1].dense + mtp_bytes)
        is_tied = "output.weight" not in tensors and weights.causal
        projector = None if probe.embeds else projector
        yield ModelSizes(
            layers=layers,
            input_bytes=input_bytes,
            measure_context=probe.measure,
            trained_context=weights.trained_context,
            tied_output_bytes=tensors.get("token_embd.weight", 0) if is_tied else 0,
            lazy_bytes=lazy_bytes,
            projector_bytes=projector.stat().st_size if projector else 0,
            min_batch=max(_non_causal_tokens(projector, options) if projector else 0, MIN_BATCH),
            mtp_layers=weights.mtp_layers,
            sliding_window=weights.sliding_window,
            recurrent=weights.recurrent,
            embeds=probe.embeds,
            pools_last_token=weights.pools_last_token,
            draft_bytes=mtp_bytes,
            uses_mtp=probe.mtp,
        )


def with_draft_model(model: ModelSizes, draft: ModelSizes) -> ModelSizes:
    """Count a draft model as a part of the output layer, whose device it shares."""

    def measure_context(placement: Placement, shape: ContextShape) -> ContextCost:
        own = draft_shape(shape, slots_take_memory=draft.recurrent or bool(draft.sliding_window))
        cost = draft.measure_context(draft_placement(placement), own)
        return model.measure_context(placement, shape).with_drafter(cost)

    *layers, output = model.layers
    layer_bytes = sum(each.dense + each.experts for each in draft.layers)
    return replace(
        model,
        layers=[*layers, LayerWeights(output.dense + layer_bytes)],
        input_bytes=model.input_bytes + draft.input_bytes,
        tied_output_bytes=model.tied_output_bytes + draft.tied_output_bytes,
        lazy_bytes=model.lazy_bytes + draft.lazy_bytes,
        measure_context=measure_context,
        draft_bytes=layer_bytes + draft.input_bytes,
    )


class _Probe:
    """A `no_alloc` model, which is opened again whenever another placement is measured."""

    def __init__(
        self, paths: Sequence[Path], options: ChatOptions, *, embeds: bool, mtp: bool
    ) -> None:
        self._paths, self._options, self.mtp = paths, options, mtp
        self._costs: dict[tuple[Placement, ContextShape], ContextCost] = {}
        self._overrides = _without_tokenizer(paths[0])
        self.weights = self._open(Placement())
        self.embeds = embeds or self.weights.embeds
        self.mtp = mtp and not self.embeds
        self.extra_bytes_per_token = 0
        """Added to each compute buffer, for each token of a batch."""

    def measure(self, placement: Placement, shape: ContextShape) -> ContextCost:
        if shape.cells > _MAX_MEASURED_CELLS:
            cost = self.measure(placement, shape._replace(cells=_MAX_MEASURED_CELLS))
            by_layer = [size * shape.cells // _MAX_MEASURED_CELLS for size in cost.by_layer]
            return cost._replace(by_layer=by_layer)
        if (placement, shape) not in self._costs:
            if placement != self.weights.placement:
                old, self.weights = self.weights, self._open(placement)
                old.close()
            cost = self._cost(context_params(self.weights, shape, embeds=self.embeds))
            if self.mtp:
                cost = cost.with_drafter(self._cost(mtp_params(self.weights, shape)))
            extra = self.extra_bytes_per_token * shape.batch
            compute = {device: size + extra for device, size in cost.compute.items()}
            self._costs[placement, shape] = cost._replace(compute=compute)
        return self._costs[placement, shape]

    def close(self) -> None:
        self.weights.close()

    def _cost(self, params: Any) -> ContextCost:
        handle, log_text = create_context(self.weights, params)
        native.llama_free(handle)
        return _parse_cost(log_text, self.weights)

    def _open(self, placement: Placement) -> Weights:
        return Weights(
            self._paths,
            self._options,
            placement,
            no_alloc=True,
            overrides=self._overrides,
            load_mtp=self.mtp,
        )


def _without_tokenizer(path: Path) -> Any:
    """Metadata overrides that keep the vocabulary's size but skip building its tokenizer.

    That is most of the time of a `no_alloc` load. None if a tensor's shape may depend on more.
    """
    try:
        values = read_header(path).values
    except ModelLoadError:  # The load will say what is wrong with the file.
        return None
    size, key = (
        values.get("tokenizer.ggml.tokens"),
        f"{values.get('general.architecture')}.vocab_size",
    )
    has_token_types = "tokenizer.ggml.token_type_count" in values
    if not isinstance(size, int) or values.get(key, size) != size or has_token_types:
        return None
    overrides: Any = (native.llama_model_kv_override * 3)()  # An empty entry terminates the array.
    tokenizer, vocabulary, _ = overrides
    tokenizer.tag, tokenizer.key = native.LLAMA_KV_OVERRIDE_TYPE_STR, b"tokenizer.ggml.model"
    vocabulary.tag, vocabulary.key = native.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode()[:127]
    tokenizer.value.val_str, vocabulary.value.val_i64 = b"none", size
    return overrides


def _layer_weights(tensors: dict[str, int], count: int) -> tuple[list[LayerWeights], int]:
    """Return the sizes of the `count` layers, of which the last is the output, and of the input."""
    dense, experts, input_bytes = [0] * count, [0] * count, 0
    for name, size in tensors.items():
        if block := re.match(r"blk\.(\d+)\.", name):
            if (index := int(block[1])) < count - 1:  # Later blocks are MTP heads.
                (experts if re.search(EXPERT_TENSORS, name) else dense)[index] += size
        elif name.startswith(("output", "cls")):
            dense[-1] += size
        else:
            input_bytes += size
    return [*map(LayerWeights, dense, experts)], input_bytes


def _mtp_bytes(tensors: dict[str, int], layers: int) -> int:
    blocks = ((re.match(r"blk\.(\d+)\.", name), size) for name, size in tensors.items())
    return sum(size for block, size in blocks if block and int(block[1]) >= layers - 1)


def _parse_cost(log_text: str, weights: Weights) -> ContextCost:
    by_layer, listed = [0] * weights.layers, list[int]()
    for layer, mebibytes in _CACHE_LINE.findall(log_text):
        if layer:
            listed.append(min(int(layer), weights.layers - 1))
            continue
        listed = listed or [*range(weights.layers - 1)]
        for index in listed:
            by_layer[index] += int(float(mebibytes) * 2**20 / len(listed))
        listed = []
    names = {gpu.buffer_name: gpu.name for gpu, _ in weights.placement.gpu_layers}
    compute: Counter[str] = Counter()
    for buffer_name, mebibytes in _BUFFER_LINE.findall(log_text):
        compute[names.get(buffer_name, HOST)] += int(float(mebibytes) * 2**20)
    return ContextCost(by_layer, compute)


def _non_causal_tokens(projector: Path, options: ChatOptions) -> int:
    with suppress(ModelLoadError):  # The load will report a damaged projector as a warning.
        kind = read_string(projector, *_PROJECTOR_TYPE_KEYS) or ""
        if limit := _NON_CAUSAL_IMAGE_TOKENS.get(kind):
            return options.image_max_tokens or limit
    return 0
