"""Keeps control markers that were typed inside a message as text.

The template joins the messages and its own markers into one string, after which the two cannot
be told apart. So typed markers are swapped for placeholders first, and put back as text while
the result is tokenised.
"""

import re
from itertools import islice

from stoker_engine.backend.vocabulary import Vocabulary, longest_match_pattern

# Unicode reserves these two for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_PLACEHOLDER = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")
IMAGE = f"{_OPEN}image{_CLOSE}"
"""Stands where an image goes. No typed text can spell it."""


class SpecialTokenEscaper:
    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        specials = vocabulary.specials
        control = [text for text, token in specials.items() if token.control]
        # Most user-defined tokens are ordinary text, such as runs of spaces. Those that the
        # template spells out, such as `<tool_call>`, are structure.
        self._structural = {
            text
            for text, token in specials.items()
            if not token.control and len(text.strip()) > 1 and text in template
        }
        self._control = longest_match_pattern(control)
        self._hidden_in_answers = longest_match_pattern([_OPEN, *control])
        self._hidden = longest_match_pattern([_OPEN, *control, *self._structural])
        self._restarts_after_marker = not control or (
            vocabulary.encode(control[0] + "a", parse_special=True)[1:]
            == vocabulary.encode("a", parse_special=False)
        )

    def hide(self, text: str, from_model: bool) -> str:
        """The model's own answers keep user-defined markers: templates look for `</think>`."""
        pattern = self._hidden_in_answers if from_model else self._hidden
        return pattern.sub(lambda found: f"{_OPEN}{found[0].encode().hex()}{_CLOSE}", text)

    def count(self, text: str, up_to: int) -> int:
        """How many markers of any kind it spells."""
        return sum(1 for _ in islice(self._vocabulary.special_pattern.finditer(text), up_to))

    def encode(self, rendered: str) -> list[int]:
        if _OPEN not in rendered:
            return self._vocabulary.encode(rendered, parse_special=True)
        parts = self._control.split(rendered)
        texts = parts[::2]
        markers = [self._vocabulary.specials[spelling] for spelling in parts[1::2]]
        for i, marker in enumerate(markers):
            texts[i] = texts[i].rstrip() if marker.strips_left else texts[i]
            texts[i + 1] = texts[i + 1].lstrip() if marker.strips_right else texts[i + 1]
        tokens = self._encode_text(texts[0], restart=True)
        for marker, text in zip(markers, texts[1:], strict=True):
            tokens += [marker.id, *self._encode_text(text, restart=self._restarts_after_marker)]
        return tokens

    def _encode_text(self, text: str, *, restart: bool) -> list[int]:
        """llama.cpp matches user-defined tokens whatever it is told, so those are cut in two."""
        plain, *rest = _PLACEHOLDER.split(text)
        runs = [[plain]]
        for code, following in zip(rest[::2], rest[1::2], strict=True):
            typed = bytes.fromhex(code).decode()
            if typed in self._structural:
                runs[-1].append(typed[0])
                runs.append([typed[1:], following])
            else:
                runs[-1] += [typed, following]
        first, *others = ("".join(run) for run in runs)
        carry_on = self._vocabulary.encode_continuation
        tokens = self._vocabulary.encode(first, parse_special=False) if restart else carry_on(first)
        return tokens + [token for run in others for token in carry_on(run)]
