"""Writes a random-weight Q4_0 model of Llama 3 8B's shape, to benchmark a GPU with no download.

python -m bench.random_model 8b.gguf && BENCH_MODEL=8b.gguf make bench
"""

import sys
from itertools import islice, product
from string import ascii_lowercase

import gguf
import numpy as np

from tests.tiny_models import CONTROL, TEMPLATE, byte_tokens

LAYERS, WIDTH, FFN, HEADS, KV_HEADS, VOCABULARY, CONTEXT = 32, 4096, 14336, 32, 8, 128_256, 8192
KIND = gguf.GGMLQuantizationType.Q4_0


def write_vocabulary(out: gguf.GGUFWriter) -> None:
    """Short runs of letters, so that English takes about two characters a token."""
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


def shapes() -> dict[str, tuple[int, ...]]:
    narrow = WIDTH // HEADS * KV_HEADS
    layer = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "ffn_down": (WIDTH, FFN)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (narrow, WIDTH))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up"], (FFN, WIDTH))
    ends = dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH)) | {"output_norm": (WIDTH,)}
    return ends | {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}


def random_tensor(shape: tuple[int, ...], dice: np.random.Generator) -> np.ndarray:
    """A Q4_0 block is a float16 scale and 32 nibbles. A random sign keeps the mean at zero."""
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    blocks = dice.integers(0, 256, (shape[0] * shape[1] // 32, 18), np.uint8)
    scales = dice.choice(np.float16([-0.2, 0.2]) / np.float16(shape[1] ** 0.5), len(blocks))
    blocks[:, :2] = scales.view(np.uint8).reshape(-1, 2)
    return blocks.reshape(shape[0], -1)


def main(path: str) -> None:
    out, dice = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(FFN)
    out.add_block_count(LAYERS)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(out)
    for name, shape in shapes().items():
        kind = KIND if len(shape) > 1 else None
        out.add_tensor(f"{name}.weight", random_tensor(shape, dice), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
