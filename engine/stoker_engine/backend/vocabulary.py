"""Tokenises and detokenises with a model's vocabulary. Any thread may use it."""

import ctypes
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice, takewhile
from typing import Any

import regex
from llama_cpp import llama_cpp as native

from stoker_protocol.errors import InvalidRequestError

_CONTROL = native.LLAMA_TOKEN_ATTR_CONTROL | native.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | native.LLAMA_TOKEN_ATTR_USER_DEFINED
_STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
_LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
_MAX_UNSPLIT_LENGTH = 4096
_SPECIALS_PER_SECTION = 256


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A token whose text is matched literally, before the text around it is tokenised."""

    id: int
    control: bool
    strips_left: bool
    strips_right: bool


class Vocabulary:
    """A model's tokenizer, with the ids of its special tokens."""

    def __init__(self, model: native.llama_model_p) -> None:
        vocab = native.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self._pieces: tuple[dict[int, bytes], ...] = ({}, {})
        self.size = native.llama_vocab_n_tokens(vocab)
        self.bos = _token_or_none(native.llama_vocab_bos(vocab))
        self.eos = _token_or_none(native.llama_vocab_eos(vocab))
        self.sep = _token_or_none(native.llama_vocab_sep(vocab))
        self._is_wordpiece = native.llama_vocab_type(vocab) == native.LLAMA_VOCAB_TYPE_WPM
        strip_setting = read_metadata(model, _STRIP_ACCENTS) or read_metadata(model, _LOWERCASE)
        self._strips_accents = strip_setting != "false"
        self.adds_bos = native.llama_vocab_get_add_bos(vocab)
        self.adds_eos = native.llama_vocab_get_add_eos(vocab)
        self.adds_sep = native.llama_vocab_get_add_sep(vocab)
        self.end_ids = frozenset(t for t in range(self.size) if native.llama_vocab_is_eog(vocab, t))

        count = ctypes.c_int32()
        suppressed = native.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
        self.suppressed: list[int] = [suppressed[i] for i in range(count.value)]

        fim = (native.llama_vocab_fim_pre, native.llama_vocab_fim_suf, native.llama_vocab_fim_mid)
        prefix, suffix, middle = (get_token(vocab) for get_token in fim)
        self.fim_ids = (prefix, suffix, middle) if min(prefix, suffix, middle) >= 0 else None

        self.specials: dict[str, SpecialToken] = {}
        for token in range(self.size):
            attributes = native.llama_vocab_get_attr(vocab, token)
            if attributes & _SPECIAL and (text := self.token_text(token)):
                self.specials[text] = SpecialToken(
                    token,
                    control=bool(attributes & _CONTROL),
                    strips_left=bool(attributes & native.LLAMA_TOKEN_ATTR_LSTRIP),
                    strips_right=bool(attributes & native.LLAMA_TOKEN_ATTR_RSTRIP),
                )

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token.id for token in self.specials.values())

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = ((self._read_piece(token, False), token) for token in range(self.size))
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}

    @cached_property
    def longest_piece(self) -> int:
        return max(len(self._read_piece(token, True)) for token in range(self.size))

    @cached_property
    def special_pattern(self) -> regex.Pattern[str]:
        return longest_match_pattern(self.specials)

    @cached_property
    def _user_defined_pattern(self) -> regex.Pattern[str]:
        return longest_match_pattern(
            text for text, token in self.specials.items() if not token.control
        )

    def encode(self, text: str, *, parse_special: bool, add_special: bool = False) -> list[int]:
        """Tokenise text. The options are those of `llama_tokenize`."""
        text = self._normalised(text) if self._is_wordpiece else text
        first, *others = self._split_into_sections(text, parse_special)
        tokens = self._encode(first, parse_special, add_special)
        if not others:
            return tokens
        # The tokens that `add_special` appended, such as EOS, must move to the last section's end.
        suffix_length = len(self._encode("", parse_special, add_special)) - (
            add_special and tokens[0] == self.bos
        )
        end = len(tokens) - suffix_length
        tokens, suffix = tokens[:end], tokens[end:]
        for section in others:
            tokens += self._encode(section, parse_special, False)[1:]
        return tokens + suffix

    def _split_into_sections(self, text: str, parse_special: bool) -> Iterator[str]:
        """Split long text, since llama.cpp's time is quadratic in the number of special tokens.

        Each section begins with the special token that ends the previous one, so that the text on
        both sides of that token is tokenised as it would be without the split.
        """
        start = 0
        if len(text) > _MAX_UNSPLIT_LENGTH:
            pattern = self.special_pattern if parse_special else self._user_defined_pattern
            specials = pattern.finditer(text)
            for found in islice(specials, _SPECIALS_PER_SECTION, None, _SPECIALS_PER_SECTION):
                yield text[start : found.end()]
                start = found.start()
        yield text[start:]

    def _encode(self, text: str, parse_special: bool, add_special: bool) -> list[int]:
        data = text.encode()
        capacity = len(data) + 8
        while True:
            tokens = (native.llama_token * capacity)()
            count = native.llama_tokenize(
                self._vocab, data, len(data), tokens, capacity, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count]
            capacity = -count

    def _normalised(self, text: str) -> str:
        """Normalise text as BERT's tokenizer does. llama.cpp's version breaks Korean and Hindi."""
        text = text.translate(dict.fromkeys(b"\v\f\x85"))
        if text.isascii() or not self._strips_accents:
            return text
        parts = unicodedata.normalize("NFD", text)
        return "".join(each for each in parts if unicodedata.category(each) != "Mn")

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise plain text without the leading space that SentencePiece adds."""
        tokens = self.encode(text, parse_special=False)
        if not tokens or b"".join(map(self.piece, tokens[:8])).startswith(text.encode()[:8]):
            return tokens
        newline = self.encode("\n", parse_special=False)
        after_newline = self.encode("\n" + text, parse_special=False)
        return after_newline[len(newline) :] if after_newline[: len(newline)] == newline else tokens

    def encode_exactly(self, text: str) -> list[int]:
        """Tokenise text so that it decodes to the same bytes, even if the tokenizer normalises."""
        tokens, data = self.encode_continuation(text), text.encode()
        if b"".join(map(self.piece, tokens)) == data or not self._byte_tokens.keys() >= set(data):
            return tokens
        return [self._byte_tokens[byte] for byte in data]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The bytes of a token. Without `special`, those of a control token are empty."""
        # Pieces are cached, because each native call releases the GIL and must wait to regain it.
        cache = self._pieces[special]
        if (piece := cache.get(token)) is None:
            piece = cache[token] = self._read_piece(token, special)
        return piece

    def _read_piece(self, token: int, special: bool) -> bytes:
        capacity = 64
        while True:
            buffer = ctypes.create_string_buffer(capacity)
            size = native.llama_token_to_piece(self._vocab, token, buffer, capacity, 0, special)
            if size >= 0:
                return buffer.raw[:size]
            capacity = -size

    def decode(self, tokens: list[int]) -> str:
        """Detokenise, keeping special tokens but not the BOS and space that `encode` adds."""
        if self._is_wordpiece:  # Only llama.cpp can restore the spaces between words.
            array = (native.llama_token * len(tokens))(*tokens)
            buffer = ctypes.create_string_buffer((self.longest_piece + 1) * len(tokens) + 1)
            size = native.llama_detokenize(
                self._vocab, array, len(tokens), buffer, len(buffer), True, False
            )
            return buffer.raw[:size].decode(errors="replace").lstrip()
        has_bos = self.adds_bos and tokens[:1] == [self.bos]
        data = b"".join(self.piece(token, special=True) for token in tokens[has_bos:])
        adds_space = b"".join(map(self.piece, self.encode("a", parse_special=False))) == b" a"
        if adds_space and has_bos:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        """Reject ids outside the vocabulary, on which llama.cpp would abort the process."""
        last = self.size - 1
        for token in tokens:
            if not 0 <= token <= last:
                message = f"`{param}` has the token id {token}, but the vocabulary is 0 to {last}"
                raise InvalidRequestError(message, param=param, limit=self.size)

    def visible_piece(self, token: int) -> bytes:
        """The bytes that a token adds to an answer. End and control tokens add none."""
        return b"" if token in self.end_ids else self.piece(token)

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.piece(token, special=True).decode(errors="replace")


def _token_or_none(token: int) -> int | None:
    return token if token >= 0 else None


def accent_overrides() -> Any:
    """Metadata overrides that turn off llama.cpp's accent stripping, which `Vocabulary` does."""
    overrides = (native.llama_model_kv_override * 2)()  # An empty entry terminates the array.
    overrides[0].tag, overrides[0].key = native.LLAMA_KV_OVERRIDE_TYPE_BOOL, _STRIP_ACCENTS.encode()
    return overrides


def read_metadata(model: native.llama_model_p, key: str) -> str:
    buffer = ctypes.create_string_buffer(256)
    native.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def read_metadata_group(model: native.llama_model_p, prefix: str) -> dict[str, str]:
    """Read the values whose keys start with `prefix`, by the rest of each key."""
    buffer, group = ctypes.create_string_buffer(256), {}
    for index in range(native.llama_model_meta_count(model)):
        native.llama_model_meta_key_by_index(model, index, buffer, len(buffer))
        if (key := buffer.value.decode(errors="replace")).startswith(prefix):
            group[key.removeprefix(prefix)] = read_metadata(model, key)
    return group


def longest_match_pattern(texts: Iterable[str]) -> regex.Pattern[str]:
    """A pattern whose only group matches the longest of the texts.

    It is a trie, so search time does not grow with the number of texts. Unlike `re`, `regex`
    releases the GIL while it searches.
    """
    ordered = sorted(set(texts))
    return regex.compile(f"({_trie_pattern(ordered) if ordered else '(?!)'})")


def _trie_pattern(ordered: list[str]) -> str:
    pairs = zip(ordered[0], ordered[-1], strict=False)
    prefix = "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    tails = [each[len(prefix) :] for each in ordered if each != prefix]
    groups = groupby(tails, lambda tail: tail[0])
    branches = "|".join(_trie_pattern([*group]) for _, group in groups)
    optional = "?" if len(tails) < len(ordered) else ""
    return regex.escape(prefix) + (f"(?:{branches}){optional}" if tails else "")
