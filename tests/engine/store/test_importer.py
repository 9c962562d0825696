"""The Llama importer, compared with a numpy reference and with the original tokenizers."""

import json
import random
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import tokenizers

import stoker
from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_engine.store.store import Store
from stoker_protocol.options import ChatOptions
from tests import tiny_models
from tests.kit import REAL_MODEL

WIDTH, HEADS, KV_HEADS, HEAD, FFN = 64, 4, 2, 16, 96
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT = {
    "type": "Split",
    "pattern": {"Regex": LLAMA3_WORDS},
    "behavior": "Isolated",
    "invert": False,
}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
STYLES = {
    "gpt-2": {"pre_tokenizer": BYTES},
    "llama 3": {
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [SPLIT, BYTES | {"use_regex": False}],
        }
    },
    "llama 2": {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES],
        }
    },
    "metaspace": {
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        }
    },
}
FRAGMENTS = [
    *[
        "the",
        "The",
        "there",
        "hello",
        "world",
        "it's",
        "I'LL",
        "naïve",
        "e\u0301",
        "Привет",
        "日本語",
    ],
    *["🦜", "👩‍👩‍👧", "1", "2024", "3.14159", "x_y", "()", "...", "!?", "<", "|", "—", "٣", "½"],
    *[" ", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "<|im_end|>"],
]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(count)]


def tokenizer_file(style):
    """A small BPE tokenizer, trained on `texts`."""
    corpus = " ".join(texts(50)).replace("<|im_end|>", "").encode("ascii", "ignore").decode()
    if byte_level := style in ("gpt-2", "llama 3"):
        tokens = tiny_models.byte_tokens()
        symbols = [tokens[byte] for byte in corpus.encode()]
    else:
        symbols = [each for each in corpus.replace(" ", "▁") if each.isprintable()]
        tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(symbols))]
    merges = []
    for _ in range(60):
        pairs = Counter(pair for pair in pairwise(symbols) if "".join(pair) not in tokens)
        merges.append(best := pairs.most_common(1)[0][0])
        tokens.append("".join(best))
        joined = f" {' '.join(symbols)} ".replace(f" {best[0]} {best[1]} ", f" {tokens[-1]} ")
        symbols = joined.strip(" ").split(" ")
    if style == "llama 2":  # A SentencePiece model lists every pair that forms a token.
        splits = [(each[:at], each[at:]) for each in tokens[-60:] for at in range(1, len(each))]
        merges = [pair for pair in splits if set(pair) <= set(tokens)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    model = {
        "type": "BPE",
        "vocab": {token: i for i, token in enumerate(tokens)},
        "merges": merges,
        "byte_fallback": not byte_level,
        "ignore_merges": style == "llama 3",
        "unk_token": None if byte_level else "<unk>",
    }
    added = [{"id": len(tokens), "content": "<|im_end|>", "special": True, **flags}]
    return {"version": "1.0", "added_tokens": added, "model": model, **STYLES[style]}


def write_checkpoint(folder, style="gpt-2", **overrides):
    tokenizer = tokenizer_file(style)
    size = len(tokenizer["model"]["vocab"]) + 3
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": size,
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "eos_token_id": size - 3,
    }
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        **{f"self_attn.{each}_proj": (WIDTH, WIDTH) for each in "qo"},
        **{f"self_attn.{each}_proj": (KV_HEADS * HEAD, WIDTH) for each in "kv"},
        **{f"mlp.{each}_proj": (FFN, WIDTH) for each in ("gate", "up")},
        "mlp.down_proj": (WIDTH, FFN),
    }
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (size, WIDTH), "norm": (WIDTH,)}
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(len(shape) == 1, 0.2, shape).astype("<f4")
        for name, shape in shapes.items()
    }
    tiny_models.write_safetensors(folder, {f"model.{n}.weight": w for n, w in weights.items()})
    (folder / "config.json").write_text(json.dumps(config | overrides))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {name.removeprefix("layers.0."): values for name, values in weights.items()}


def reference_logprobs(w, tokens, rope):
    """A reference Llama in numpy, with the same RoPE layout as transformers."""
    frequencies = 10_000.0 ** -(np.arange(0, HEAD, 2) / HEAD)
    if rope:
        blend = np.clip((64 * frequencies / (2 * np.pi) - 1) / (4 - 1), 0, 1)
        frequencies = blend * frequencies + (1 - blend) * frequencies / 8
    rotations = np.exp(1j * np.arange(len(tokens))[:, None, None] * frequencies)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name]

    x = w["embed_tokens"][tokens]
    q, k, v = (
        (norm(x, "input_layernorm") @ w[f"self_attn.{each}_proj"].T).reshape(len(tokens), -1, HEAD)
        for each in "qkv"
    )
    q, k = ((each[..., : HEAD // 2] + 1j * each[..., HEAD // 2 :]) * rotations for each in (q, k))
    k, v = (each.repeat(HEADS // KV_HEADS, axis=1) for each in (k, v))
    scores = np.exp(np.einsum("hd,thd->ht", q[-1], k.conj()).real / HEAD**0.5)
    mixed = np.einsum("ht,thd->hd", scores / scores.sum(-1, keepdims=True), v).ravel()
    x = x[-1] + w["self_attn.o_proj"] @ mixed
    gate, up = (w[f"mlp.{n}_proj"] @ norm(x, "post_attention_layernorm") for n in ("gate", "up"))
    x = x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
    logits = w["embed_tokens"] @ norm(x, "norm")
    return logits - np.log(np.exp(logits).sum())


def assert_tokenises_alike(files, tokenizer_path):
    start_backend()
    original = tokenizers.Tokenizer.from_file(str(tokenizer_path)).compile()
    with closing(Weights(files.paths, ChatOptions(), Placement())) as weights:
        for text in texts(2000):
            expected = list(original.encode(text, add_special_tokens=False).ids)
            assert weights.vocabulary.encode(text, parse_special=True) == expected, text


@pytest.mark.parametrize(
    ("quant", "rope", "tolerance"),
    [(":F32", None, 1e-3), (":F32", LLAMA3_ROPE, 1e-3), ("", None, 0.2)],
)
def test_an_imported_model_computes_what_its_checkpoint_does(
    client, tmp_path, quant, rope, tolerance
):
    weights, prompt = write_checkpoint(tmp_path, rope_scaling=rope), list(range(40, 90))
    answer = client.completions.create(
        model=f"{tmp_path}{quant}", prompt=prompt, max_tokens=1, logprobs=10
    )
    best = sorted(reference_logprobs(weights, prompt, rope), reverse=True)[:10]
    found = list(answer.choices[0].logprobs.top_logprobs[0].values())
    assert found == pytest.approx(best, abs=tolerance)


@pytest.mark.parametrize("style", STYLES)
def test_an_imported_model_tokenises_as_its_checkpoint_does(tmp_path, home, style):
    write_checkpoint(tmp_path, style)
    files = Store(home, offline=True).fetch(str(tmp_path), lambda *_: None)
    assert_tokenises_alike(files, tmp_path / "tokenizer.json")


@pytest.mark.timeout(600)
def test_the_real_model_tokenises_as_its_checkpoint_does(real_home):
    files = Store(real_home, offline=False).fetch(REAL_MODEL, lambda *_: None)
    original = huggingface_hub.hf_hub_download(REAL_MODEL, "tokenizer.json", cache_dir=real_home)
    assert_tokenises_alike(files, Path(original))


def test_a_checkpoint_is_imported_once_until_it_changes(client, tmp_path):
    def stages():
        reports = []
        client.reload(tmp_path, on_progress=reports.append)
        return {each.stage for each in reports}

    write_checkpoint(tmp_path)
    assert (stages(), stages()) == ({"import", "load"}, {"load"})
    write_checkpoint(tmp_path, rope_theta=500.0)
    assert stages() == {"import", "load"}


def test_an_unsupported_or_damaged_checkpoint_is_refused_with_the_cause(client, tmp_path):
    write_checkpoint(tmp_path, architectures=["GPT2LMHeadModel"])
    with pytest.raises(stoker.ModelLoadError, match=r"GPT2LMHeadModel.*Use a GGUF file"):
        client.reload(tmp_path)
    write_checkpoint(tmp_path)
    mixed = tokenizer_file("metaspace") | STYLES["llama 2"] | {"pre_tokenizer": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(mixed))
    with pytest.raises(stoker.ModelLoadError, match=r"not its merges.*Use a GGUF file"):
        client.reload(tmp_path)
    write_checkpoint(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(stoker.ModelLoadError, match="truncated"):
        client.reload(tmp_path)


def test_the_sampling_defaults_in_generation_config_are_kept(tmp_path, home):
    write_checkpoint(tmp_path)
    config = {"temperature": 1, "top_k": 20.0, "top_p": 0.5, "repetition_penalty": 1.25}
    config |= {"min_p": None, "mirostat": "no", "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    for quant in ("Q8_0", "Q4_K_M"):
        [path] = Store(home, offline=True).fetch(f"{tmp_path}:{quant}", lambda *_: None).paths
        found = {
            key.removeprefix("general.sampling."): (field.contents(), field.types[0].name)
            for key, field in gguf.GGUFReader(path).fields.items()
            if key.startswith("general.sampling.")
        }
        assert found == {
            "temp": (1, "FLOAT32"),
            "top_k": (20, "INT32"),
            "top_p": (0.5, "FLOAT32"),
            "penalty_repeat": (1.25, "FLOAT32"),
        }
