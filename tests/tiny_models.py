"""Tiny random-weight float32 models, which load in milliseconds.

There is a chat model for each kind of sequence memory in llama.cpp. They emit random bytes, and a
byte's token id is its value. There is also an embedding model and a vision projector.
"""

import json
import string

import gguf
import numpy as np

KINDS = {"dense": "llama", "sliding": "gemma3", "hybrid": "lfm2", "recurrent": "mamba"}
WIDTH, HEADS, FFN, LAYERS = 64, 2, 128, 2
CONTROL = ["<|im_start|>", "<|im_end|>"]
FILL_IN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
START, END, VOCABULARY = 257, 258, 259
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The models ask for no truncation, so that tests reach every token and every branch of a grammar.
NO_TRUNCATION = {"top_k": 0}
# mtmd puts these tokens around an image, and uses the id -1 for any that the model lacks.
VISION_TOKENS = {"markers": ("<fake_token_around_image>", "<global-img>"), "words": ("\n\n",)}
TILE, PATCH, MERGE = 32, 8, 2
TILE_TOKENS = (TILE // PATCH // MERGE) ** 2
PAD, UNKNOWN, CLS, SEP, MASK = range(5)


def byte_tokens() -> list[str]:
    """The 256 byte tokens. Byte-level BPE maps unprintable bytes to code points from 256 up."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(b if b in printable else next(spare)) for b in range(256)]


def layer_shapes(
    arch: str, layer: int, ffn: int = FFN, experts: int = 0
) -> dict[str, tuple[int, ...]]:
    if arch.startswith("qwen35"):
        return _qwen35_layer(layer, ffn, experts)
    if arch == "mamba":
        inner, state, rank = 2 * WIDTH, 16, 4
        return {
            "attn_norm.weight": (WIDTH,),
            "ssm_in.weight": (2 * inner, WIDTH),
            "ssm_conv1d.weight": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x.weight": (rank + 2 * state, inner),
            "ssm_dt.weight": (inner, rank),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, state),
            "ssm_d": (inner,),
            "ssm_out.weight": (WIDTH, inner),
        }
    shapes = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    feed_forward = {"ffn_gate": (ffn, WIDTH), "ffn_up": (ffn, WIDTH), "ffn_down": (WIDTH, ffn)}
    if experts:
        feed_forward = {f"{name}_exps": (experts, *shape) for name, shape in feed_forward.items()}
        feed_forward["ffn_gate_inp"] = (experts, WIDTH)
    shapes |= feed_forward
    if arch == "lfm2" and layer == 0:
        shapes |= {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH)}
        shapes |= {"shortconv.out_proj": (WIDTH, WIDTH)}
    else:
        shapes |= {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        if arch not in ("llama", "qwen2vl"):
            shapes |= {"attn_q_norm": (WIDTH // HEADS,), "attn_k_norm": (WIDTH // HEADS,)}
    if arch == "gemma3":
        shapes |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _qwen35_layer(layer, ffn, experts):
    """The first layer is a gated delta net. The others attend, with a gate beside each query."""
    shapes = {
        name.replace("ffn_norm", "post_attention_norm"): shape
        for name, shape in layer_shapes("qwen3", layer, ffn, experts).items()
        if layer or name.startswith(("ffn", "attn_norm"))
    }
    if experts:
        shared = {
            "gate": (ffn, WIDTH),
            "up": (ffn, WIDTH),
            "down": (WIDTH, ffn),
            "gate_inp": (WIDTH,),
        }
        shapes |= {f"ffn_{name}_shexp.weight": shape for name, shape in shared.items()}
    if layer:
        return shapes | {"attn_q.weight": (2 * WIDTH, WIDTH)}
    return shapes | {
        "attn_qkv.weight": (3 * WIDTH, WIDTH),
        "attn_gate.weight": (WIDTH, WIDTH),
        "ssm_conv1d.weight": (3 * WIDTH, 4),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": (HEADS,),
        "ssm_alpha.weight": (HEADS, WIDTH),
        "ssm_beta.weight": (HEADS, WIDTH),
        "ssm_norm.weight": (WIDTH // HEADS,),
        "ssm_out.weight": (WIDTH, WIDTH),
    }


def write(
    path,
    arch="llama",
    *,
    template=TEMPLATE,
    add_bos=False,
    fill_in=False,
    seed=0,
    split=0,
    context=8192,
    ffn=FFN,
    layers=LAYERS,
    experts=0,
    mtp_layers=0,
    markers=(),
    words=(),
    sampling=NO_TRUNCATION,
    pooling=None,
    rerank_template=None,
    edit=None,
):
    """Write a chat model, and return its path.

    `split` is the number of tensors in each file. `markers` are extra control tokens, and `words`
    are extra normal tokens. `sampling` has the values of the keys under `general.sampling`. With
    a `rerank_template`, the model is a reranker like Qwen3's.
    `edit` takes a tensor's name and values, and returns the values to write.
    """
    control = [*CONTROL, *(FILL_IN if fill_in else []), *markers]
    word_tokens = ["".join(byte_tokens()[byte] for byte in word.encode()) for word in words]
    tokens = [*byte_tokens(), "th", *control, *word_tokens]
    out = gguf.GGUFWriter(path, arch, split_max_tensors=split)
    out.add_context_length(context)
    out.add_embedding_length(WIDTH)
    out.add_block_count(layers + mtp_layers)
    if pooling:
        out.add_pooling_type(gguf.PoolingType[pooling.upper()])
    if mtp_layers:
        out.add_nextn_predict_layers(mtp_layers)
    if experts:
        out.add_expert_count(experts)
        out.add_expert_used_count(2)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_feed_forward_length(0 if arch == "mamba" else ffn)
    out.add_head_count(0 if arch == "mamba" else HEADS)
    if arch == "gemma3":
        out.add_sliding_window(32)
    elif arch == "qwen2vl":
        out.add_rope_dimension_sections([4, 6, 6, 0])
    elif arch.startswith("qwen35"):
        out.add_rope_dimension_sections([4, 6, 6, 0])
        out.add_array(
            f"{arch}.attention.recurrent_layers", [i == 0 for i in range(layers + mtp_layers)]
        )
        out.add_expert_feed_forward_length(ffn)
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(WIDTH)
        out.add_ssm_state_size(WIDTH // HEADS)
        out.add_ssm_time_step_rank(HEADS)
        out.add_ssm_group_count(HEADS)
    elif arch == "lfm2":
        out.add_head_count_kv([0] + [HEADS] * (layers - 1))
        out.add_shortconv_l_cache(3)
    elif arch == "mamba":
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(2 * WIDTH)
        out.add_ssm_state_size(16)
        out.add_ssm_time_step_rank(4)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_merges(["t h"])
    out.add_bos_token_id(START)
    out.add_eos_token_id(END)
    out.add_add_bos_token(add_bos)
    if template:
        out.add_chat_template(template)
    for key, value in sampling.items():
        out.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))

    final_norm = "token_embd_norm" if arch == "lfm2" else "output_norm"
    shapes = {"token_embd.weight": (len(tokens), WIDTH), "output.weight": (len(tokens), WIDTH)}
    shapes[f"{final_norm}.weight"] = (WIDTH,)
    if rerank_template:
        out.add_chat_template([{"name": "rerank", "template": rerank_template}])
        out.add_classifier_output_labels(["yes", "no"])
        shapes["cls.output.weight"] = (2, WIDTH)
    for layer in range(layers + mtp_layers * arch.startswith("qwen35")):
        parts = layer_shapes(arch, layer, ffn, experts)
        if layer >= layers:
            parts["nextn.eh_proj.weight"] = (WIDTH, 2 * WIDTH)
            parts |= dict.fromkeys(["nextn.enorm.weight", "nextn.hnorm.weight"], (WIDTH,))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    return _write_random_tensors(out, path, shapes, seed, edit=edit)


def write_draft(path, arch="llama", **keywords):
    """Write a model that is near to the one that `write` gives, and so often agrees with it."""
    random = np.random.default_rng(1)
    return write(path, arch, edit=lambda _, v: v * random.normal(1, 0.03, v.shape), **keywords)


def write_with_mtp_head(path, arch="qwen35", **keywords):
    """Write a model whose head often agrees with it: in both, the last token counts most."""

    def edit(name, values):
        if name.endswith("eh_proj.weight"):
            return np.eye(*values.shape) + 0.1 * values
        ends_block = "ffn_down" in name or "_out" in name
        return values * (8 if name == "token_embd.weight" else 0.1 if ends_block else 1)

    return write(path, arch, mtp_layers=1, experts=4 * arch.endswith("moe"), edit=edit, **keywords)


def write_embedder(
    path, *, pooling="mean", context=512, seed=0, labels=(), heads=(), roberta_pairs=False
):
    """Write a BERT that has one token for each ASCII character other than a space.

    `pooling` is "mean", "cls", "last" or "none". With None, the file has no pooling type. A
    reranker has `labels`, and the `heads` "cls" and "cls.output". `roberta_pairs` gives it two
    separators between a query and a document, as bge-reranker has.
    """
    control = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    inner = string.ascii_lowercase + string.digits
    tokens = [*control, *(f"▁{each}" for each in inner + string.punctuation), *inner]
    out = gguf.GGUFWriter(path, "bert")
    out.add_context_length(context)
    out.add_embedding_length(WIDTH)
    out.add_block_count(LAYERS)
    out.add_layer_norm_eps(1e-12)
    out.add_feed_forward_length(FFN)
    out.add_head_count(HEADS)
    out.add_causal_attention(False)
    if pooling:
        out.add_pooling_type(gguf.PoolingType[pooling.upper()])
    if labels:
        out.add_classifier_output_labels(labels)
    out.add_tokenizer_model("bert")
    out.add_token_list(tokens)
    out.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    out.add_token_type_count(2)
    out.add_pad_token_id(PAD)
    out.add_unk_token_id(UNKNOWN)
    out.add_bos_token_id(CLS)
    out.add_sep_token_id(SEP)
    out.add_mask_token_id(MASK)
    if roberta_pairs:
        out.add_eos_token_id(SEP)
        out.add_add_eos_token(True)

    shapes = {"token_embd.weight": (len(tokens), WIDTH), "token_types.weight": (2, WIDTH)}
    shapes["position_embd.weight"] = (context, WIDTH)
    shapes |= with_biases({"token_embd_norm": (WIDTH,)})
    for layer in range(LAYERS):
        parts = _encoder_layer("attn_output", "attn_output_norm", "layer_output_norm")
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    widths = {"cls": WIDTH, "cls.output": len(labels) or 1}
    shapes |= with_biases({name: (widths[name], WIDTH) for name in heads})
    # Token embeddings must outweigh positions and biases, or all texts would get similar vectors.
    return _write_random_tensors(out, path, shapes, seed, amplified="token_embd.weight")


def write_projector(path, kind="idefics3", *, tiles=1, tile=TILE, width=WIDTH, seed=0):
    """Write a vision projector. The Idefics3 kind needs a model with `VISION_TOKENS`.

    An image is scaled to `tiles` tiles along its longer side, and an overview tile is added.
    """
    out = gguf.GGUFWriter(path, "clip")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type(kind)
    out.add_vision_image_size(tile)
    out.add_vision_preproc_image_size(tiles * tile)
    out.add_vision_patch_size(PATCH)
    out.add_vision_projector_scale_factor(MERGE)
    out.add_vision_embedding_length(WIDTH)
    out.add_vision_feed_forward_length(FFN)
    out.add_vision_projection_dim(width)
    out.add_vision_block_count(1)
    out.add_vision_head_count(HEADS)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_use_gelu(True)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)

    shapes = with_biases({"v.patch_embd": (WIDTH, 3, PATCH, PATCH), "v.post_ln": (WIDTH,)})
    shapes["v.position_embd.weight"] = ((tile // PATCH) ** 2, WIDTH)
    parts = _encoder_layer("attn_out", "ln1", "ln2")
    shapes |= {f"v.blk.0.{name}": shape for name, shape in parts.items()}
    if kind == "gemma3":
        shapes |= {
            "mm.input_projection.weight": (WIDTH, width),
            "mm.soft_emb_norm.weight": (WIDTH,),
        }
    elif kind == "qwen2vl_merger":
        del shapes["v.patch_embd.bias"], shapes["v.position_embd.weight"]
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
        shapes |= with_biases({"mm.0": (FFN, WIDTH * MERGE**2), "mm.2": (width, FFN)})
    else:
        shapes["mm.model.fc.weight"] = (width, WIDTH * MERGE**2)
    return _write_random_tensors(out, path, shapes, seed)


def write_safetensors(folder, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        dtype = {"float32": "F32", "int64": "I64"}[values.dtype.name]
        span = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": span}
        data += values.tobytes()
    encoded = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def _encoder_layer(output, *norms):
    shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", output], (WIDTH, WIDTH))
    shapes |= {"ffn_up": (FFN, WIDTH), "ffn_down": (WIDTH, FFN)}
    return with_biases(shapes | dict.fromkeys(norms, (WIDTH,)))


def with_biases(shapes):
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _write_random_tensors(out, path, shapes, seed, amplified=None, edit=None):
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        is_norm = len(shape) == 1 and name.endswith(".weight")
        values = np.ones(shape) if is_norm else random.normal(0, shape[-1] ** -0.5, shape)
        values *= 8 if name == amplified else 1
        values = edit(name, values) if edit else values
        out.add_tensor(
            name, (-np.abs(values) if name.endswith("ssm_a") else values).astype(np.float32)
        )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return str(out.format_shard_names(path)[0])
