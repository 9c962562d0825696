"""Writes a BPE tokenizer.json as GGUF metadata, or refuses it if llama.cpp would differ."""

import re
from typing import Any

from gguf import GGUFWriter, TokenType
from msgspec import Struct

from stoker_engine.store.importer.checkpoint import Checkpoint, unsupported

TokenizerStep = dict[str, Any]

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The names of llama.cpp's built-in pre-tokenizers, by their steps and `ignore_merges`.
_BYTE_LEVEL_NAMES = {
    (("bytes and words",), False): "gpt-2",
    (("digits", "bytes and words"), False): "smollm",
    ((_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "smaug-bpe",
    ((_WORD_PATTERN.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
}
# The value is whether the tokenizer adds a space before the text.
_SENTENCEPIECE_STEPS = {("prepend ▁", "spaces to ▁"): True, ("spaces to ▁",): False}


class _BpeAddedToken(Struct):
    """An entry of `added_tokens` in tokenizer.json."""

    id: int
    content: str
    special: bool = False


class _BpeModel(Struct):
    """The `model` section of tokenizer.json."""

    type: str = "BPE"
    vocab: dict[str, int] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _BpeFile(Struct):
    """The fields of a BPE tokenizer.json that the importer reads."""

    model: _BpeModel
    added_tokens: list[_BpeAddedToken] = []
    normalizer: TokenizerStep | None = None
    pre_tokenizer: TokenizerStep | None = None
    post_processor: TokenizerStep | None = None


class _TokenObject(Struct):
    """A special token that tokenizer_config.json gives as an object instead of a string."""

    content: str


class _NamedTemplate(Struct):
    """One of several chat templates in tokenizer_config.json."""

    name: str
    template: str


class _TokenizerConfig(Struct):
    """The fields of tokenizer_config.json or chat_template.json that the importer reads."""

    bos_token: str | _TokenObject | None = None
    eos_token: str | _TokenObject | None = None
    chat_template: str | list[_NamedTemplate] | None = None


class _TokenIds(Struct):
    """The special token ids in config.json or generation_config.json."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class _ModelTokenIds(_TokenIds):
    """The special token ids in config.json, which a vision model nests in `text_config`."""

    text_config: _TokenIds | None = None


class BpeTokenizer:
    """Converts a checkpoint's byte-level or SentencePiece-style BPE tokenizer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._file = file = checkpoint.read("tokenizer.json", _BpeFile)
        self._config = checkpoint.read(
            "tokenizer_config.json", _TokenizerConfig, _TokenizerConfig()
        )
        if file.model.type != "BPE" or not isinstance(file.model.vocab, dict):
            raise unsupported(f"a {file.model.type} tokenizer")
        self._ids = file.model.vocab | {added.content: added.id for added in file.added_tokens}
        self._steps = tuple(
            map(_step_name, _flatten(file.normalizer) + _flatten(file.pre_tokenizer))
        )
        self._byte_level_name = _BYTE_LEVEL_NAMES.get((self._steps, file.model.ignore_merges))
        known = self._steps in _SENTENCEPIECE_STEPS or self._steps == ("metaspace first",)
        if not self._byte_level_name and not (known and file.model.byte_fallback):
            raise unsupported(f"a tokenizer with the steps {list(self._steps)}")
        self._merges = [m if isinstance(m, str) else " ".join(m) for m in file.model.merges]
        if self._steps in _SENTENCEPIECE_STEPS and not _has_every_merge(
            self._merges, file.model.vocab
        ):
            raise unsupported("a tokenizer that has SentencePiece's steps but not its merges")

    def write(self, writer: GGUFWriter, size: int) -> None:
        """`size` is the embedding matrix's row count, which is often padded past the last token."""
        if max(self._ids.values(), default=size) >= size:
            raise unsupported(f"a tokenizer that does not fit the model's {size} tokens")
        texts = {token: text for text, token in self._ids.items()}
        tokens = [texts.get(i, f"[PAD{i}]") for i in range(size)]
        types = [self._type_of(texts.get(i)) for i in range(size)]
        for added in self._file.added_tokens:
            types[added.id] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        self._write_merges(writer, tokens)
        self._write_special_ids(writer)
        if template := self._chat_template():
            writer.add_chat_template(template)

    def _type_of(self, text: str | None) -> TokenType:
        if text is None:
            return TokenType.UNUSED
        is_byte = self._file.model.byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", text)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    def _write_merges(self, writer: GGUFWriter, tokens: list[str]) -> None:
        merges = self._merges
        if self._steps in _SENTENCEPIECE_STEPS:
            # SentencePiece merges by the score of the result, so an earlier merge scores higher.
            ranks = {m.replace(" ", ""): rank for rank, m in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
            writer.add_add_space_prefix(_SENTENCEPIECE_STEPS[self._steps])
            return
        writer.add_token_merges(merges)
        if self._byte_level_name:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._byte_level_name)
        else:
            # Of llama.cpp's tokenizers, only this one can add a space before the first word only.
            writer.add_tokenizer_model("gemma4")
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")

    def _write_special_ids(self, writer: GGUFWriter) -> None:
        outer = self._checkpoint.read("config.json", _ModelTokenIds)
        config = outer.text_config or outer
        generation = self._checkpoint.read("generation_config.json", _TokenIds, _TokenIds())
        added_bos = self._added_bos()
        bos_candidates = [added_bos, self._id_of(self._config.bos_token), config.bos_token_id]
        if (bos := next((each for each in bos_candidates if each is not None), None)) is not None:
            writer.add_bos_token_id(bos)
        writer.add_add_bos_token(added_bos is not None)
        if (unknown := self._id_of(self._file.model.unk_token)) is not None:
            writer.add_unk_token_id(unknown)

        end_ids: list[int | None] = [self._id_of(self._config.eos_token)]
        for listed in (generation.eos_token_id, outer.eos_token_id, config.eos_token_id):
            end_ids += listed if isinstance(listed, list) else [listed]
        distinct = dict.fromkeys(end for end in end_ids if end is not None)
        # GGUF has three keys for end tokens. llama.cpp also recognises common ones by their text.
        setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, end in zip(setters, distinct, strict=False):
            add(end)

    def _added_bos(self) -> int | None:
        for step in _flatten(self._file.post_processor):
            if step.get("single") and (first := step["single"][0].get("SpecialToken")):
                return self._ids.get(first["id"])
        return None

    def _id_of(self, token: str | _TokenObject | None) -> int | None:
        return self._ids.get(token.content if isinstance(token, _TokenObject) else token or "")

    def _chat_template(self) -> str | None:
        if self._checkpoint.has("chat_template.jinja"):
            return (self._checkpoint.folder / "chat_template.jinja").read_text("utf-8-sig")
        # A vision model keeps its template in chat_template.json. The tokenizer's may be outdated.
        template = self._checkpoint.read(
            "chat_template.json", _TokenizerConfig, self._config
        ).chat_template
        if isinstance(template, list):
            return next((each.template for each in template if each.name == "default"), None)
        return template


def _has_every_merge(merges: list[str], vocabulary: dict[str, int]) -> bool:
    """Whether the merges include every pair of tokens that forms a merged token.

    SentencePiece joins any such pair and BPE joins only the listed ones, so they agree only then.
    """
    listed, results = set(merges), {merge.replace(" ", "") for merge in merges}
    splits = ((text[:at], text[at:]) for text in results for at in range(1, len(text)))
    return all(f"{a} {b}" in listed for a, b in splits if a in vocabulary and b in vocabulary)


def _flatten(step: TokenizerStep | None) -> list[TokenizerStep]:
    if step is None:
        return []
    if step.get("type") != "Sequence":
        return [step]
    inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [each for part in inner for each in _flatten(part)]


def _step_name(step: TokenizerStep) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes and words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return regex
        case {"type": "Prepend", "prepend": "▁"}:
            return "prepend ▁"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "spaces to ▁"
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}:
            return "metaspace first"
    return str(step.get("type"))
