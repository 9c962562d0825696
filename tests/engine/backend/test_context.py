"""llama.cpp contexts, used directly."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from stoker_engine.backend.context import BatchEntry, LlamaContext
from stoker_engine.backend.embedding import EmbeddingContext
from stoker_engine.backend.fitting import ContextShape, FreeMemory, Placement, fit_model
from stoker_engine.backend.measuring import measure_model
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_protocol.options import ChatOptions
from tests import tiny_models


@pytest.fixture
def load(cleanup):
    start_backend()

    def load_weights(path):
        return cleanup.enter_context(closing(Weights([Path(path)], ChatOptions(), Placement())))

    return load_weights


def test_a_slot_with_no_window_cells_offers_no_shorter_prefix(load, models):
    with closing(LlamaContext(load(models["sliding"]), ContextShape(2048, 4, 512), 1)) as context:
        assert context.shortest_prefix(0, 100) == 100


def test_a_full_window_cache_never_refuses_a_batch_or_gives_a_stale_prefix(load, models):
    """Random copies and appends, with the fewest cells that llama.cpp gives the window cache."""
    weights, slots, batch = load(models["sliding"]), 8, 256
    random, held = np.random.default_rng(0), [[] for _ in range(slots)]
    with (
        closing(LlamaContext(weights, ContextShape(8192, slots, batch), 1)) as context,
        closing(LlamaContext(weights, ContextShape(1024, 1, 1024), 1)) as fresh,
    ):
        for _ in range(60):
            source, slot = map(int, random.choice(slots, 2, replace=False))
            if random.random() < 0.5 or len(held[slot]) > 700:
                length = len(held[source]) if len(held[source]) <= 700 else 0
                context.truncate(slot, 0)
                if length:
                    length = context.shortest_prefix(source, length) or length
                    assert context.copy(source, slot, length)
                held[slot] = held[source][:length]
            tokens = random.integers(256, size=random.choice([1, 40, batch])).tolist()
            [[logits]] = context.decode([BatchEntry(slot, len(held[slot]), tokens, 1)])
            held[slot] += tokens
            fresh.truncate(0, 0)
            [[expected]] = fresh.decode([BatchEntry(0, 0, held[slot], 1)])
            assert logits == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("pooling", "batch"), [("last", 512), ("mean", 2048)])
def test_only_last_token_pooling_reads_an_input_in_several_batches(load, tmp_path, pooling, batch):
    path = Path(tiny_models.write(tmp_path / "m.gguf", context=2048, pooling=pooling))
    weights, inputs = load(path), [[*b"abcdefg" * 100], [*b"xy"], [*b"hello" * 150]]
    with measure_model([path], None, ChatOptions(), embeds=False) as sizes:
        shape = fit_model(sizes, FreeMemory([], 2**32), ChatOptions()).shape
    assert shape.batch == batch

    def vectors(shape):
        with closing(EmbeddingContext(weights, shape, 1)) as context:
            return context.encode(inputs, lambda: None)

    assert vectors(shape) == pytest.approx(vectors(shape._replace(batch=2048)), abs=1e-3)
