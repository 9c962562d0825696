"""Keeps special tokens that appear in a message's text from being tokenised as special tokens.

The template joins the messages and its own special tokens into one string, after which the two
cannot be told apart. So the special tokens in messages are replaced by placeholders before
rendering, and restored as plain text during tokenisation.
"""

import re
from itertools import islice

from stoker_engine.backend.vocabulary import Vocabulary, longest_match_pattern

# Unicode reserves these two noncharacters for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PLACEHOLDER = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")
IMAGE_MARKER = f"{_OPEN}image{_CLOSE}"
"""Marks the position of an image. A message cannot contain it, because `_OPEN` is escaped."""
REASONING_MARKER, CONTENT_MARKER = f"{_OPEN}reasoning{_CLOSE}", f"{_OPEN}content{_CLOSE}"
"""Mark where a template puts an answer's reasoning and content."""


class SpecialTokenEscaper:
    """Escapes special tokens before a chat is rendered, and tokenises the rendered text."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        specials = vocabulary.specials
        control = [text for text, token in specials.items() if token.control]
        # Most user-defined tokens are ordinary text, such as runs of spaces. Only those that appear
        # in the template, such as `<tool_call>`, carry structure and need escaping.
        self._structural = {
            text
            for text, token in specials.items()
            if not token.control and len(text.strip()) > 1 and text in template
        }
        self._control = longest_match_pattern(control)
        self._escaped_in_answers = longest_match_pattern([_OPEN, *control])
        self._escaped_in_input = longest_match_pattern([_OPEN, *control, *self._structural])
        # Whether text after a control token is tokenised like the start of a text. SentencePiece,
        # for example, adds a leading space there.
        self._new_segment_after_marker = not control or (
            vocabulary.encode(control[0] + "a", parse_special=True)[1:]
            == vocabulary.encode("a", parse_special=False)
        )

    def escape(self, text: str, from_model: bool) -> str:
        """Replace special tokens with placeholders.

        The model's own answers keep their user-defined tokens, since templates look for `</think>`.
        """
        pattern = self._escaped_in_answers if from_model else self._escaped_in_input
        return pattern.sub(lambda found: f"{_OPEN}{found[0].encode().hex()}{_CLOSE}", text)

    def count(self, text: str, up_to: int) -> int:
        """Count the special tokens of any kind in a text, stopping at `up_to`."""
        return sum(1 for _ in islice(self._vocabulary.special_pattern.finditer(text), up_to))

    def encode(self, rendered: str) -> list[int]:
        """Tokenise a rendered chat, in which placeholders become plain text again."""
        if _OPEN not in rendered:
            return self._vocabulary.encode(rendered, parse_special=True)
        parts = self._control.split(rendered)
        texts = parts[::2]
        markers = [self._vocabulary.specials[spelling] for spelling in parts[1::2]]
        for i, marker in enumerate(markers):
            texts[i] = texts[i].rstrip() if marker.strips_left else texts[i]
            texts[i + 1] = texts[i + 1].lstrip() if marker.strips_right else texts[i + 1]
        tokens = self._encode_text(texts[0], new_segment=True)
        for marker, text in zip(markers, texts[1:], strict=True):
            tokens += [
                marker.id,
                *self._encode_text(text, new_segment=self._new_segment_after_marker),
            ]
        return tokens

    def encode_plain(self, text: str, *, new_segment: bool) -> list[int]:
        """Tokenise a user's text. With `new_segment`, SentencePiece adds its leading space."""
        return self._encode_text(self.escape(text, from_model=False), new_segment=new_segment)

    def _encode_text(self, text: str, *, new_segment: bool) -> list[int]:
        """Tokenise the text between two control tokens.

        llama.cpp matches user-defined tokens even when `parse_special` is off. To keep one as text,
        it is split after its first character, and the halves are tokenised separately.
        """
        plain, *rest = _PLACEHOLDER.split(text)
        runs = [[plain]]
        for hex_digits, following in zip(rest[::2], rest[1::2], strict=True):
            original = bytes.fromhex(hex_digits).decode()
            if original in self._structural:
                runs[-1].append(original[0])
                runs.append([original[1:], following])
            else:
                runs[-1] += [original, following]
        first, *others = ("".join(run) for run in runs)
        continuation = self._vocabulary.encode_continuation
        tokens = (
            self._vocabulary.encode(first, parse_special=False)
            if new_segment
            else continuation(first)
        )
        return tokens + [token for run in others for token in continuation(run)]
