"""The BERT importer, compared with a numpy reference and with the original tokenizer."""

import json
import random
import string
from contextlib import closing

import huggingface_hub
import llama_cpp
import numpy as np
import pytest

from stoker_engine.backend.native_log import start_backend
from stoker_engine.store.importer.convert import convert
from stoker_engine.store.store import Store
from stoker_protocol.errors import ModelLoadError
from tests import bert_reference, tiny_models

REAL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, FFN, POSITIONS = 64, 96, 128
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "café naïve Ångström",
    "cafe\u0301 nai\u0308ve A\u030angstro\u0308m",
    "CAFÉ NAÏVE ÅNGSTRÖM",
    "日本語のテキストです。中文测试",
    "Hello, world! (a+b)=$3.14 — “ok”… ##x",
    "I ❤️ 🦜 and 👩‍👩‍👧",
    "Привет, мой мир \tand\u00a0spaces\r\n",
    "",
]
LETTERS = string.ascii_letters + string.digits + "éÉïÏåÅöÖ\u0301"
# These ids differ from the original BERT's, which llama.cpp assumes when a file gives none.
SPECIALS = ["[SEP]", "[UNK]", "[CLS]"]
VOCABULARY = [
    *SPECIALS,
    *LETTERS,
    *(f"##{each}" for each in [*LETTERS, "ve", "ick", "▁a"]),
    *string.punctuation,
    *["the", "The", "cafe", "café", "日", "本", "🦜"],
]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def update_json(path, **values):
    write_json(path, json.loads(path.read_bytes()) | values)


def tokenizer_file(**normalizer):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": each, "special": True, **flags} for i, each in enumerate(SPECIALS)
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": True,
            "strip_accents": None,
            **normalizer,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 0]},
        "model": {
            "type": "WordPiece",
            "vocab": {token: i for i, token in enumerate(VOCABULARY)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def random_weights():
    layer = {f"attention.self.{each}": (WIDTH, WIDTH) for each in ("query", "key", "value")}
    layer |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (FFN, WIDTH), "output.dense": (WIDTH, FFN)}
    layer |= {"output.LayerNorm": (WIDTH,)}
    parts = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    parts |= {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    rows = {"word": len(VOCABULARY) + 3, "position": POSITIONS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in rows.items()}
    shapes |= tiny_models.with_biases(parts)
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(name.endswith("Norm.weight"), 0.15, shape).astype("<f4")
        for name, shape in shapes.items()
    } | {"embeddings.position_ids": np.arange(POSITIONS, dtype="<i8")}


def write_modules(folder, *extra_modules, **pooling):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}" if i else ""}
        for i, kind in enumerate(["Transformer", "Pooling", *extra_modules])
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)


@pytest.fixture
def folder(tmp_path):
    config = {
        "architectures": ["BertModel"],
        "vocab_size": len(VOCABULARY) + 3,
        "hidden_size": WIDTH,
        "intermediate_size": FFN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": POSITIONS,
    }
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "tokenizer.json", tokenizer_file())
    tiny_models.write_safetensors(tmp_path, random_weights())
    return tmp_path


@pytest.fixture
def load(cleanup):
    start_backend()
    options = {"embedding": True, "n_ctx": 0, "n_threads_batch": 1, "verbose": False}
    return lambda path: cleanup.enter_context(closing(llama_cpp.Llama(str(path), **options)))


def imported(folder, quant="F32"):
    convert(folder, target := folder / "out/model.gguf", quant, lambda *_: None)
    return target


def cosines(model, expected):
    return (np.array([model.embed(text, normalize=True) for text in TEXTS]) * expected).sum(1)


def assert_tokenises_alike(model, folder):
    rng, fragments = random.Random(0), [*" ".join(TEXTS).split(" "), "[SEP]", *" " * 20]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 8))) for _ in range(500)]
    for text, expected in zip(texts, bert_reference.tokenise(folder, texts), strict=True):
        assert model.tokenize(text.encode(), special=True) == expected, text


@pytest.mark.parametrize(
    ("quant", "min_cosine"), [("F32", 0.99999), ("F16", 0.9999), ("Q8_0", 0.999), ("Q6_K", 0.99)]
)
@pytest.mark.parametrize("pooling", [None, "mean_tokens", "cls_token"])
def test_an_imported_embedder_gives_its_checkpoints_vectors(
    folder, load, pooling, quant, min_cosine
):
    if pooling:
        write_modules(folder, "Normalize", **{f"pooling_mode_{pooling}": True})
    model = load(imported(folder, quant))
    assert min(cosines(model, bert_reference.embed(folder, TEXTS))) > min_cosine


def test_a_masked_language_model_is_imported_as_its_encoder(folder, load):
    expected = bert_reference.embed(folder, TEXTS)
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in random_weights().items()
    }
    tiny_models.write_safetensors(folder, renamed | {"cls.predictions.bias": np.ones(9, "<f4")})
    update_json(folder / "config.json", architectures=["BertForMaskedLM"])
    assert min(cosines(load(imported(folder)), expected)) > 0.99999


def test_a_pooling_mode_can_be_given_by_name(folder, load):
    write_modules(folder, pooling_mode="lasttoken")
    assert load(imported(folder)).pooling_type() == llama_cpp.LLAMA_POOLING_TYPE_LAST


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("strip_accents", [None, True, False])
def test_case_and_accents_are_kept_or_lost_as_in_the_checkpoint(
    folder, load, lowercase, strip_accents
):
    file = tokenizer_file(lowercase=lowercase, strip_accents=strip_accents)
    write_json(folder / "tokenizer.json", file)
    assert_tokenises_alike(load(imported(folder)), folder)


def test_sentence_transformers_can_lower_the_case_for_a_cased_tokenizer(folder, load):
    write_json(folder / "tokenizer.json", tokenizer_file(lowercase=False))
    write_modules(folder)
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    tokens = load(imported(folder)).tokenize("The CAFÉ".encode())
    assert [VOCABULARY[each] for each in tokens] == ["[CLS]", "the", "café", "[SEP]"]


@pytest.mark.parametrize(
    ("file", "values", "reason"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "mean_tokens and max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pools by weightedmean"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "'query: ' before"),
        ("config.json", {"hidden_act": "relu"}, "activation relu"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key positions"),
        ("config.json", {"vocab_size": 10}, "does not fit"),
        ("tokenizer.json", {"model": {"type": "Unigram", "vocab": []}}, "Unigram tokenizer"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ("tokenizer.json", {"post_processor": None}, "between two special tokens"),
        (
            "tokenizer.json",
            {"added_tokens": [{"id": len(VOCABULARY), "content": "covid", "normalized": True}]},
            "added words",
        ),
    ],
)
def test_a_checkpoint_whose_vectors_would_change_is_refused(folder, file, values, reason):
    write_modules(folder, pooling_mode_mean_tokens=True)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"q": "query: "}})
    update_json(folder / file, **values)
    with pytest.raises(ModelLoadError, match=reason):
        imported(folder)
    assert not list(folder.glob("out/*"))


def test_a_dense_module_is_refused(folder):
    write_modules(folder, "Dense", "Normalize")
    with pytest.raises(ModelLoadError, match="modules Transformer, Pooling, Dense, Normalize"):
        imported(folder)


@pytest.mark.timeout(600)
def test_the_real_embedder_gives_the_originals_tokens_and_vectors(real_home, load):
    model = load(Store(real_home, offline=False).fetch(REAL_EMBEDDER, lambda *_: None).paths[0])
    original = huggingface_hub.snapshot_download(
        REAL_EMBEDDER, allow_patterns=bert_reference.FILES, cache_dir=real_home
    )
    assert model.n_ctx() == 512
    assert_tokenises_alike(model, original)
    assert min(cosines(model, bert_reference.embed(original, TEXTS))) > 0.995


@pytest.fixture
def classifier(folder):
    rng = np.random.default_rng(1)
    head = {"classifier.weight": (1, WIDTH), "classifier.bias": (1,)}
    weights = {f"bert.{name}": values for name, values in random_weights().items()}
    weights |= {name: rng.normal(0, 1, shape).astype("<f4") for name, shape in head.items()}
    tiny_models.write_safetensors(folder, weights)
    update_json(folder / "config.json", architectures=["BertForSequenceClassification"])
    return folder


def test_a_reranker_matches_the_reference_with_its_token_types(classifier, client):
    update_json(classifier / "config.json", id2label={"0": "LABEL_0"})
    results = client.rerank("The café?", TEXTS, model=imported(classifier)).results
    scores = [each.relevance_score for each in sorted(results, key=lambda each: each.index)]
    assert scores == pytest.approx(bert_reference.score(classifier, "The café?", TEXTS), abs=0.02)


@pytest.mark.parametrize(("labels", "count"), [(None, 2), (dict.fromkeys("012", "a"), 3)])
def test_a_classifier_with_several_labels_is_refused(classifier, labels, count):
    update_json(classifier / "config.json", id2label=labels)
    with pytest.raises(ModelLoadError, match=f"a classifier with {count} labels"):
        imported(classifier)
