"""A reference BERT in numpy. It shares no code with the importer or with llama.cpp."""

import json
import math
from pathlib import Path

import numpy as np
import tokenizers

# What `embed` reads from a sentence-transformers repository.
FILES = ["config.json", "tokenizer.json", "model.safetensors", "1_Pooling/config.json"]


def embed(folder, texts):
    """One vector of length 1 for each text, from a checkpoint with float32 weights."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    weights = read_weights(folder / "model.safetensors")
    pooling = folder / "1_Pooling/config.json"
    uses_cls = pooling.exists() and json.loads(pooling.read_bytes()).get("pooling_mode_cls_token")
    states = [encode(weights, config, ids) for ids in tokenise(folder, texts)]
    vectors = np.array([each[0] if uses_cls else each.mean(0) for each in states])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def score(folder, query, documents):
    """A cross-encoder's logit for each document."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    w, scores = read_weights(folder / "model.safetensors"), []
    first, *seconds = tokenise(folder, [query, *documents])
    for _, *second in seconds:  # The pair has only the query's CLS.
        state = encode(w, config, first + second, [0] * len(first) + [1] * len(second))[0]
        pooled = np.tanh(w["pooler.dense.weight"] @ state + w["pooler.dense.bias"])
        scores.append((w["classifier.weight"] @ pooled + w["classifier.bias"]).item())
    return scores


def tokenise(folder, texts):
    """Tokenise with CLS and SEP, ignoring any padding and truncation in tokenizer.json."""
    file = json.loads((Path(folder) / "tokenizer.json").read_bytes())
    plain = json.dumps(file | {"padding": None, "truncation": None})
    tokenizer = tokenizers.Tokenizer.from_str(plain).compile()
    return [list(tokenizer.encode(text).ids) for text in texts]


def read_weights(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name.removeprefix("bert."): np.frombuffer(
            data, "<f4", math.prod(entry["shape"]), start + entry["data_offsets"][0]
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if entry.get("dtype") == "F32"
    }


def encode(w, config, ids, token_types=0):
    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        deviation = np.sqrt(x.var(-1, keepdims=True) + config.get("layer_norm_eps", 1e-12))
        return (x - x.mean(-1, keepdims=True)) / deviation * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["embeddings.word_embeddings.weight"][ids]
    x = x + w["embeddings.position_embeddings.weight"][: len(ids)]
    x = norm(x + w["embeddings.token_type_embeddings.weight"][token_types], "embeddings.LayerNorm")
    head_shape = (len(ids), config["num_attention_heads"], -1)
    for layer in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{each}").reshape(head_shape).swapaxes(0, 1)
            for each in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        attended = (
            (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        )
        x = x + linear(attended, f"{layer}.attention.output.dense")
        x = norm(x, f"{layer}.attention.output.LayerNorm")
        inner = linear(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")
    return x
