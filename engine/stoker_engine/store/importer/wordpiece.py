"""Writes BERT's tokenizer.json as GGUF metadata, or refuses it if llama.cpp would differ."""

from typing import Any

from gguf import GGUFWriter, TokenType
from msgspec import Struct

from stoker_engine.store.importer.checkpoint import Checkpoint, unsupported

_WORD_START = "▁"


class _WordPieceAddedToken(Struct):
    """An entry of `added_tokens` in tokenizer.json."""

    id: int
    content: str
    special: bool = False
    normalized: bool = False


class _WordPieceModel(Struct):
    """The `model` section of tokenizer.json."""

    type: str = "WordPiece"
    vocab: dict[str, int] | list[Any] = {}
    unk_token: str | None = None
    continuing_subword_prefix: str | None = "##"


class _Normalizer(Struct):
    """The `normalizer` section of tokenizer.json."""

    type: str
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None


class _PreTokenizer(Struct):
    """The `pre_tokenizer` section of tokenizer.json."""

    type: str


class _WordPieceFile(Struct):
    """The fields of a WordPiece tokenizer.json that the importer reads."""

    model: _WordPieceModel
    added_tokens: list[_WordPieceAddedToken] = []
    normalizer: _Normalizer | None = None
    pre_tokenizer: _PreTokenizer | None = None
    post_processor: dict[str, Any] | None = None


class WordPieceTokenizer:
    """Converts a checkpoint's WordPiece tokenizer."""

    def __init__(self, checkpoint: Checkpoint, *, force_lowercase: bool) -> None:
        """With `force_lowercase`, text is lowercased even if the tokenizer is cased."""
        file = checkpoint.read("tokenizer.json", _WordPieceFile)
        model, normalizer = file.model, file.normalizer
        if model.type != "WordPiece" or not isinstance(model.vocab, dict):
            raise unsupported(f"a BERT with a {model.type} tokenizer")
        steps = [step.type for step in (normalizer, file.pre_tokenizer) if step]
        if not normalizer or steps != ["BertNormalizer", "BertPreTokenizer"]:
            raise unsupported(f"a WordPiece tokenizer with the steps {steps}")
        if not (normalizer.clean_text and normalizer.handle_chinese_chars):
            raise unsupported("a WordPiece tokenizer without clean_text or handle_chinese_chars")
        self._lowercase = normalizer.lowercase or force_lowercase
        self._strip_accents = (
            normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
        )
        # llama.cpp looks for added tokens before it normalises, so it would miss "COVID".
        if (self._lowercase or self._strip_accents) and any(
            added.normalized and not added.special for added in file.added_tokens
        ):
            raise unsupported("an uncased WordPiece tokenizer with added words")

        prefix = model.continuing_subword_prefix or ""
        self._tokens = {
            token: (piece, TokenType.NORMAL)
            for text, token in model.vocab.items()
            if (piece := _to_llama_cpp_piece(text, prefix))
        }
        for added in file.added_tokens:
            kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
            self._tokens[added.id] = (added.content, kind)
        ids = model.vocab | {added.content: added.id for added in file.added_tokens}
        needed = (*_enclosing_tokens(file.post_processor), model.unk_token)
        if not prefix or not all(text in ids for text in needed):
            raise unsupported("a WordPiece tokenizer that lacks BERT's special tokens")
        self._cls, self._sep, self._unknown = (ids[str(text)] for text in needed)
        self._padding, self._mask = (ids.get(text, self._unknown) for text in ("[PAD]", "[MASK]"))

    def write(self, writer: GGUFWriter, size: int, copies: int = 1) -> None:
        """`size` is the embedding matrix's row count, which is often padded past the last token.

        If the file has several `copies` of that matrix, no text maps to the later ones.
        """
        if max(self._tokens) >= size:
            raise unsupported(f"a tokenizer that does not fit the model's {size} tokens")
        tokens = [
            self._tokens.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size * copies)
        ]
        writer.add_tokenizer_model("bert")
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", self._lowercase)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", self._strip_accents)
        # llama.cpp assumes the original BERT's id for any of these that is left out.
        writer.add_bos_token_id(self._cls)
        writer.add_sep_token_id(self._sep)
        writer.add_unk_token_id(self._unknown)
        writer.add_pad_token_id(self._padding)
        writer.add_mask_token_id(self._mask)

    def write_pair_layout(self, writer: GGUFWriter) -> None:
        """Declare a reranker's input as `[CLS] query [SEP] document [SEP]`."""
        writer.add_eos_token_id(self._sep)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
        writer.add_add_sep_token(False)


def _to_llama_cpp_piece(text: str, prefix: str) -> str | None:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    if text == prefix or not text.startswith(prefix):
        return _WORD_START + text
    inner = text.removeprefix(prefix)
    return None if inner.startswith(_WORD_START) else inner  # It would look like a word's start.


def _enclosing_tokens(post_processor: dict[str, Any] | None) -> tuple[str, str]:
    """The tokens before and after a text. llama.cpp always adds exactly one of each."""
    match post_processor:
        case {"type": "BertProcessing", "cls": [str(first), _], "sep": [str(last), _]}:
            return first, last
        case {
            "single": [
                {"SpecialToken": {"id": str(first)}},
                {"Sequence": _},
                {"SpecialToken": {"id": str(last)}},
            ]
        }:
            return first, last
    raise unsupported("a WordPiece tokenizer that does not put a text between two special tokens")
