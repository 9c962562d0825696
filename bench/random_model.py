"""Writes a random-weight Q4_K_M model of Llama 3 8B's shape, to benchmark with no download.

python -m bench.random_model 8b.gguf && BENCH_MODEL=8b.gguf make bench

A second argument divides each feed-forward block into that many experts, of which two are used.
"""

import math
import sys
from itertools import islice, product
from string import ascii_lowercase

import gguf
import numpy as np

from tests.tiny_models import CONTROL, TEMPLATE, byte_tokens

LAYERS, WIDTH, FFN, HEADS, KV_HEADS, VOCABULARY, CONTEXT = 32, 4096, 14336, 32, 8, 128_256, 32768
F32, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))


def write_vocabulary(out: gguf.GGUFWriter) -> None:
    """Tokens are short runs of letters, so English takes about two characters per token."""
    runs = ("".join(each) for size in (2, 3, 4) for each in product(ascii_lowercase, repeat=size))
    words = list(islice(runs, VOCABULARY - 256 - len(CONTROL)))
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*byte_tokens(), *words, *CONTROL])
    normal = [gguf.TokenType.NORMAL] * (VOCABULARY - len(CONTROL))
    out.add_token_types(normal + [gguf.TokenType.CONTROL] * len(CONTROL))
    out.add_token_merges(
        [f"{word[:at]} {word[at:]}" for word in words for at in range(1, len(word))]
    )
    out.add_bos_token_id(VOCABULARY - 2)
    out.add_eos_token_id(VOCABULARY - 1)
    out.add_chat_template(TEMPLATE)


def shapes(experts: int) -> dict[str, tuple[int, ...]]:
    kv_width = WIDTH // HEADS * KV_HEADS
    layer = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (kv_width, WIDTH))
    if experts:
        layer |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (experts, FFN // experts, WIDTH))
        layer |= {
            "ffn_down_exps": (experts, WIDTH, FFN // experts),
            "ffn_gate_inp": (experts, WIDTH),
        }
    else:
        layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (FFN, WIDTH)) | {"ffn_down": (WIDTH, FFN)}
    ends = dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH)) | {"output_norm": (WIDTH,)}
    return ends | {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}


def tensor_type(name: str) -> gguf.GGMLQuantizationType:
    """Q4_K_M gives six bits to the output layer, and to two tensors in half of the layers."""
    if name.endswith(("_norm", "_inp")):
        return F32
    if name.endswith(("attn_v", "ffn_down", "ffn_down_exps")):
        layer, edge = int(name.split(".")[1]), LAYERS // 8
        return Q4_K if edge <= layer < LAYERS - edge and (layer - edge) % 3 != 2 else Q6_K
    return Q6_K if name == "output" else Q4_K


def random_tensor(
    shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, rng: np.random.Generator
) -> np.ndarray:
    """Return random blocks, scaled so that a row has a mean near 0 and a norm near 1."""
    deviation = shape[-1] ** -0.5
    if kind == F32:
        values = np.ones(shape) if len(shape) == 1 else rng.normal(0, deviation, shape)
        return values.astype(np.float32)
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


def main(path: str, experts: int = 0) -> None:
    out, rng = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(FFN // (experts or 1))
    if experts:
        out.add_expert_count(experts)
        out.add_expert_used_count(2)
    out.add_block_count(LAYERS)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(out)
    for name, shape in shapes(experts).items():
        kind = tensor_type(name)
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
    main(sys.argv[1], *map(int, sys.argv[2:])) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
