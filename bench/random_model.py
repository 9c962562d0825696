"""Writes a random-weight Q4_K_M model of Llama 3 8B's shape, to benchmark with no download.

python -m bench.random_model 8b.gguf && BENCH_MODEL=8b.gguf make bench
"""

import argparse
import math
from dataclasses import dataclass
from itertools import islice, product
from string import ascii_lowercase

import gguf
import numpy as np

from tests.tiny_models import CONTROL, TEMPLATE, byte_tokens

CONTEXT = 32768
F32, Q4_K, Q6_K, Q8_0 = (gguf.GGMLQuantizationType[n] for n in ("F32", "Q4_K", "Q6_K", "Q8_0"))


@dataclass(frozen=True)
class Dimensions:
    """The sizes of a Llama model."""

    layers: int = 32
    width: int = 4096
    ffn: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256
    experts: int = 0


NO_BODY = Dimensions(layers=1, width=32, ffn=32, heads=1, kv_heads=1, vocabulary=150_000)


def write_vocabulary(out: gguf.GGUFWriter, size: int) -> None:
    """Tokens are short runs of letters, so English takes about two characters per token."""
    runs = ("".join(each) for size in (2, 3, 4) for each in product(ascii_lowercase, repeat=size))
    words = list(islice(runs, size - 256 - len(CONTROL)))
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*byte_tokens(), *words, *CONTROL])
    normal = [gguf.TokenType.NORMAL] * (size - len(CONTROL))
    out.add_token_types(normal + [gguf.TokenType.CONTROL] * len(CONTROL))
    out.add_token_merges(
        [f"{word[:at]} {word[at:]}" for word in words for at in range(1, len(word))]
    )
    out.add_bos_token_id(size - 2)
    out.add_eos_token_id(size - 1)
    out.add_chat_template(TEMPLATE)


def shapes(model: Dimensions) -> dict[str, tuple[int, ...]]:
    width, experts = model.width, model.experts
    layer = {"attn_norm": (width,), "ffn_norm": (width,)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (width // model.heads * model.kv_heads, width))
    ffn = model.ffn // (experts or 1)
    feed_forward = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    if experts:
        feed_forward = {f"{name}_exps": (experts, *shape) for name, shape in feed_forward.items()}
        feed_forward["ffn_gate_inp"] = (experts, width)
    tensors = dict.fromkeys(["token_embd", "output"], (model.vocabulary, width))
    tensors["output_norm"] = (width,)
    for index in range(model.layers):
        tensors |= {f"blk.{index}.{name}": shape for name, shape in (layer | feed_forward).items()}
    return tensors


def tensor_type(name: str, model: Dimensions) -> gguf.GGMLQuantizationType:
    """Q4_K_M gives six bits to the output layer, and to two tensors in half of the layers."""
    if name.endswith(("_norm", "_inp")):
        return F32
    if model.width < gguf.GGML_QUANT_SIZES[Q4_K][0]:
        return Q8_0
    if name.endswith(("attn_v", "ffn_down", "ffn_down_exps")):
        layer, edge = int(name.split(".")[1]), model.layers // 8
        return Q4_K if edge <= layer < model.layers - edge and (layer - edge) % 3 != 2 else Q6_K
    return Q6_K if name == "output" else Q4_K


def random_tensor(
    shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, rng: np.random.Generator
) -> np.ndarray:
    """Return random blocks, scaled so that a row has a mean near 0 and a norm near 1."""
    deviation = shape[-1] ** -0.5
    if kind in (F32, Q8_0):
        values = np.ones(shape) if len(shape) == 1 else rng.normal(0, deviation, shape)
        return gguf.quants.quantize(values.astype(np.float32), kind)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (math.prod(shape) // count, size), np.uint8)
    if kind == Q4_K:
        # A block starts with a scale and an offset, and then a 6-bit factor of each for every
        # sub-block. With all factors at 63, an offset of 7.5 scales centres the 4-bit values.
        scale = deviation / (63 * np.arange(16).std())
        blocks[:, :4] = np.float16([scale, 7.5 * scale]).view(np.uint8)
        blocks[:, 4:16] = 0xFF
    else:
        # A weight is a signed 6-bit value times a signed 8-bit factor times the block's last field.
        scale = deviation / (np.arange(64).std() * np.arange(256).std())
        blocks[:, -2:] = np.float16([scale]).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_model(path: str, model: Dimensions) -> None:
    out, rng = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(model.width)
    out.add_feed_forward_length(model.ffn // (model.experts or 1))
    if model.experts:
        out.add_expert_count(model.experts)
        out.add_expert_used_count(2)
    out.add_block_count(model.layers)
    out.add_head_count(model.heads)
    out.add_head_count_kv(model.kv_heads)
    out.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(out, model.vocabulary)
    for name, shape in shapes(model).items():
        kind = tensor_type(name, model)
        tensor = random_tensor(shape, kind, rng)
        if name == "output":
            # Make single-byte tokens unlikely: a server holds back those that are invalid UTF-8.
            tensor[:256] = 0
        out.add_tensor(f"{name}.weight", tensor, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--experts", type=int, default=0, help="split each feed-forward block")
    parser.add_argument("--no-body", action="store_true", help="leave little but the vocabulary")
    given = parser.parse_args()
    write_model(given.file, NO_BODY if given.no_body else Dimensions(experts=given.experts))
