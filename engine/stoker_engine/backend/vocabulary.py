"""A model's tokens. Safe on any thread.

Finds special tokens in text, in a time that does not grow with how many there are.
"""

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

_HIDDEN = native.LLAMA_TOKEN_ATTR_CONTROL | native.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _HIDDEN | native.LLAMA_TOKEN_ATTR_USER_DEFINED
_STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
_LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
_LONGEST_UNCUT = 4096
_SPECIALS_PER_SECTION = 256


@dataclass(frozen=True, slots=True)
class SpecialToken:
    """A token that is matched by its spelling, before the text around it is tokenised."""

    id: int
    control: bool
    strips_left: bool
    strips_right: bool


class Vocabulary:
    def __init__(self, model: native.llama_model_p) -> None:
        vocab = native.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self._pieces: tuple[dict[int, bytes], ...] = ({}, {})
        self.size = native.llama_vocab_n_tokens(vocab)
        self.bos = _present(native.llama_vocab_bos(vocab))
        self.eos = _present(native.llama_vocab_eos(vocab))
        self._splits_words = native.llama_vocab_type(vocab) == native.LLAMA_VOCAB_TYPE_WPM
        strips = metadata(model, _STRIP_ACCENTS) or metadata(model, _LOWERCASE)
        self._strips_accents = strips != "false"
        self.adds_bos = native.llama_vocab_get_add_bos(vocab)
        self.end_ids = frozenset(t for t in range(self.size) if native.llama_vocab_is_eog(vocab, t))

        count = ctypes.c_int32()
        suppressed = native.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
        self.suppressed: list[int] = [suppressed[i] for i in range(count.value)]

        fill = (native.llama_vocab_fim_pre, native.llama_vocab_fim_suf, native.llama_vocab_fim_mid)
        prefix, suffix, middle = (token_of(vocab) for token_of in fill)
        self.fim_ids = (prefix, suffix, middle) if min(prefix, suffix, middle) >= 0 else None

        self.specials: dict[str, SpecialToken] = {}
        for token in range(self.size):
            attributes = native.llama_vocab_get_attr(vocab, token)
            if attributes & _SPECIAL and (spelling := self.token_text(token)):
                self.specials[spelling] = SpecialToken(
                    token,
                    control=bool(attributes & _HIDDEN),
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
    def _any_user_defined(self) -> regex.Pattern[str]:
        return longest_match_pattern(
            text for text, token in self.specials.items() if not token.control
        )

    def encode(self, text: str, *, parse_special: bool, add_special: bool = False) -> list[int]:
        """The options are those of `llama_tokenize`."""
        text = self._normalised(text) if self._splits_words else text
        first, *others = self._sections(text, parse_special)
        tokens = self._encode(first, parse_special, add_special)
        if not others:
            return tokens
        frame_end = len(self._encode("", parse_special, add_special)) - (
            add_special and tokens[0] == self.bos
        )
        tokens, closing = tokens[: len(tokens) - frame_end], tokens[len(tokens) - frame_end :]
        for section in others:
            tokens += self._encode(section, parse_special, False)[1:]
        return tokens + closing

    def _sections(self, text: str, parse_special: bool) -> Iterator[str]:
        """llama.cpp's time grows with the square of the special tokens in a text, so it is cut.

        Each section begins with the special token that ends the one before, so that the text on
        both sides of that token is tokenised as it would be in the whole.
        """
        start = 0
        if len(text) > _LONGEST_UNCUT:
            specials = (self.special_pattern if parse_special else self._any_user_defined).finditer(
                text
            )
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
        """As BERT's tokenizer does it. llama.cpp's own way breaks Korean and Hindi."""
        text = text.translate(dict.fromkeys(b"\v\f\x85"))
        if text.isascii() or not self._strips_accents:
            return text
        parts = unicodedata.normalize("NFD", text)
        return "".join(each for each in parts if unicodedata.category(each) != "Mn")

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenise plain text without the space that SentencePiece puts in front of a start."""
        tokens = self.encode(text, parse_special=False)
        if not tokens or b"".join(map(self.piece, tokens[:8])).startswith(text.encode()[:8]):
            return tokens
        lead = self.encode("\n", parse_special=False)
        behind_lead = self.encode("\n" + text, parse_special=False)
        return behind_lead[len(lead) :] if behind_lead[: len(lead)] == lead else tokens

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell these very bytes, even where the tokenizer would normalise them."""
        tokens, data = self.encode_continuation(text), text.encode()
        if b"".join(map(self.piece, tokens)) == data or not self._byte_tokens.keys() >= set(data):
            return tokens
        return [self._byte_tokens[byte] for byte in data]

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The bytes that a token stands for. Without `special`, a control token has none."""
        # Each native call gives up the GIL, and must then wait for any thread that is busy.
        known = self._pieces[special]
        if (piece := known.get(token)) is None:
            piece = known[token] = self._read_piece(token, special)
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
        """The text, with special spelled out, and without the frame that a prompt is given."""
        if self._splits_words:  # Only llama.cpp can put the spaces back.
            array = (native.llama_token * len(tokens))(*tokens)
            buffer = ctypes.create_string_buffer((self.longest_piece + 1) * len(tokens) + 1)
            size = native.llama_detokenize(
                self._vocab, array, len(tokens), buffer, len(buffer), True, False
            )
            return buffer.raw[:size].decode(errors="replace").lstrip()
        began = self.adds_bos and tokens[:1] == [self.bos]
        data = b"".join(self.piece(token, special=True) for token in tokens[began:])
        pads = b"".join(map(self.piece, self.encode("a", parse_special=False))) == b" a"
        return (data.removeprefix(b" ") if pads and began else data).decode(errors="replace")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        """llama.cpp aborts the process on a token that it does not have."""
        last = self.size - 1
        for token in tokens:
            if not 0 <= token <= last:
                message = f"`{param}` has the token id {token}, but the vocabulary is 0 to {last}"
                raise InvalidRequestError(message, param=param, limit=self.size)

    def visible_piece(self, token: int) -> bytes:
        """What a token adds to an answer."""
        return b"" if token in self.end_ids else self.piece(token)

    def token_text(self, token: int | None) -> str:
        return "" if token is None else self.piece(token, special=True).decode(errors="replace")


def _present(token: int) -> int | None:
    return token if token >= 0 else None


def own_normalising() -> Any:
    """The overrides that leave accents to `Vocabulary`, in a list that an empty one ends."""
    overrides = (native.llama_model_kv_override * 2)()
    overrides[0].tag, overrides[0].key = native.LLAMA_KV_OVERRIDE_TYPE_BOOL, _STRIP_ACCENTS.encode()
    return overrides


def metadata(model: native.llama_model_p, key: str) -> str:
    buffer = ctypes.create_string_buffer(256)
    native.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def longest_match_pattern(spellings: Iterable[str]) -> regex.Pattern[str]:
    """Matches the longest of them, as its one group. Unlike `re`, it searches without the GIL."""
    ordered = sorted(set(spellings))
    return regex.compile(f"({_trie(ordered) if ordered else '(?!)'})")


def _trie(ordered: list[str]) -> str:
    pairs = zip(ordered[0], ordered[-1], strict=False)
    shared = "".join(letter for letter, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    tails = [each[len(shared) :] for each in ordered if each != shared]
    branches = "|".join(_trie([*group]) for _, group in groupby(tails, lambda each: each[0]))
    optional = "?" if len(tails) < len(ordered) else ""
    return regex.escape(shared) + (f"(?:{branches}){optional}" if tails else "")
