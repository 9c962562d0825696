"""Builds the prompts of a chat or a text completion."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.chat import render_chat
from stoker_engine.prompt.images import ImageChunks, ImageEncoder, ImageTile
from stoker_engine.prompt.prefill import Prefill
from stoker_engine.prompt.special_tokens import IMAGE_MARKER, SpecialTokenEscaper
from stoker_engine.prompt.template import CACHED_TEMPLATES, ChatTemplate
from stoker_engine.prompt.template_check import check_template
from stoker_protocol.errors import ContextWindowSizeExceededError, InvalidRequestError
from stoker_protocol.requests import Body, ChatCompletionRequest, TextPart

_ESTIMATE_ABOVE_CHARS = 100_000
_ENDING_CHARS = 64


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, with its images and the positions that matter for prefix caching."""

    tokens: list[int]
    boundaries: tuple[int, ...] = ()
    """Prefix lengths at which a later prompt is likely to diverge from this one."""
    ending: str = ""
    """The text in front of the answer, which shows whether the reasoning is open or closed."""
    prefill: str = ""
    """The reasoning or content that follows `ending`, and that the answer continues."""
    tiles: dict[range, ImageTile] = field(default_factory=dict)
    """The image tiles, by the range of tokens that each occupies."""


class PromptBuilder:
    """Builds prompts with one model's vocabulary, chat template and image encoder."""

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, image_encoder: ImageEncoder
    ) -> None:
        self._image_encoder = image_encoder
        self._vocabulary = vocabulary
        self._template_source = template
        self._for_template = lru_cache(CACHED_TEMPLATES)(
            partial(PromptBuilder, vocabulary, image_encoder=image_encoder)
        )

    def with_template(self, override: str | None) -> "PromptBuilder":
        """Return the builder that uses this chat template, or with None the model's own."""
        if override is None:
            return self
        check_template(override)
        return self._for_template(override)

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._vocabulary, self._template_source or "")

    @cached_property
    def _fill_in_escaper(self) -> SpecialTokenEscaper:
        markers = map(self._vocabulary.token_text, self._vocabulary.fim_ids or ())
        return SpecialTokenEscaper(self._vocabulary, "".join(markers))

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        return probe_template(self._template_source, self._vocabulary)

    def build(self, body: Body, created: int, context_size: int, scope: str) -> Iterator[Prompt]:
        """Yield a chat's one prompt, or each prompt of a text completion."""
        if isinstance(body, ChatCompletionRequest):
            self._reject_oversized_chat(body, context_size)
            rendered = render_chat(body, created, self.capabilities, self._escaper.escape)
            self._reject_oversized_text(rendered, context_size, "messages")
            images = (self._image_encoder.tokenize(*each, scope) for each in body.images.items())
            if rendered.count(IMAGE_MARKER) != len(body.images):
                message = "The model's chat template leaves out a message that has an image"
                raise InvalidRequestError(message, param="messages")
            prompt = self._chat_prompt(rendered, images, context_size)
            if prefill := Prefill.of(body, self.capabilities.reasoning):
                continued = prefill.continued_text
                before = rendered.removesuffix(self._escaper.escape(continued, from_model=True))
                prompt = replace(prompt, ending=before[-_ENDING_CHARS:], prefill=continued)
            yield _check_length(prompt, context_size, "messages")
            return
        for each in body.prompts:
            for text in (each, body.suffix):
                self._reject_oversized_text(text, context_size, "prompt")
            prompt = Prompt(self._completion_tokens(each, body.suffix))
            yield _check_length(prompt, context_size, "prompt")

    def _reject_oversized_text(self, text: object, context_size: int, param: str) -> None:
        """Reject a text that cannot fit, from a lower bound on its token count.

        Tokenising megabytes takes minutes and cannot be interrupted.
        """
        if isinstance(text, str) and len(text) > _ESTIMATE_ABOVE_CHARS:
            min_tokens = len(text) // self._vocabulary.longest_piece
            min_tokens = max(min_tokens, self._escaper.count(text, up_to=context_size))
            if min_tokens >= context_size:
                raise _too_long_error(min_tokens, context_size, param, "at least ")

    def _reject_oversized_chat(self, body: ChatCompletionRequest, context_size: int) -> None:
        """Reject a chat that cannot fit, before spending time on rendering it.

        Assistant messages are not counted, because the template may drop their reasoning.
        """
        parts = (part for each in body.messages if each.role != "assistant" for part in each.parts)
        texts = [part.text for part in parts if isinstance(part, TextPart) and part.text.strip()]
        if len(texts) >= context_size:
            raise _too_long_error(len(texts), context_size, "messages", "at least ")
        self._reject_oversized_text("".join(map(str.strip, texts)), context_size, "messages")

    def _chat_prompt(
        self, rendered: str, images: Iterator[ImageChunks], context_size: int
    ) -> Prompt:
        first, *others = rendered.split(IMAGE_MARKER)
        tokens, tiles = self._with_bos(self._escaper.encode(first)), {}
        for text in others:
            if len(tokens) >= context_size:  # Stop before decoding another image.
                raise _too_long_error(len(tokens), context_size, "messages", "at least ")
            for chunk in next(images):
                if isinstance(chunk, ImageTile):
                    tiles[range(len(tokens), len(tokens) + len(chunk.tokens))] = chunk
                tokens += chunk.tokens if isinstance(chunk, ImageTile) else chunk
            tokens += self._escaper.encode(text)
        if tokens and tokens[-1] < 0:  # Image placeholders are negative.
            raise InvalidRequestError("A prompt cannot end in an image", param="messages")
        turn_ends = [i + 1 for i, token in enumerate(tokens) if token in self._vocabulary.end_ids]
        # Prompts tend to diverge after the system prompt, or before or after the last message.
        boundaries = (*turn_ends[:1], *turn_ends[-2:])
        return Prompt(tokens, boundaries, rendered[-_ENDING_CHARS:], tiles=tiles)

    def _completion_tokens(self, prompt: str | list[int], suffix: str | None) -> list[int]:
        if not isinstance(prompt, str):
            self._vocabulary.check_ids(prompt, "prompt")
        if suffix:
            return self._fill_in_tokens(prompt, suffix)
        if isinstance(prompt, str):
            return self._with_bos(self._vocabulary.encode(prompt, parse_special=True))
        return prompt

    def _fill_in_tokens(self, prefix: str | list[int], suffix: str) -> list[int]:
        """Both sides are parts of a user's file, so a special token in them is plain text."""
        if self._vocabulary.fim_ids is None:
            message = "`suffix` needs fill-in-the-middle tokens, and this model has none"
            raise InvalidRequestError(message, param="suffix")
        fim_prefix, fim_suffix, fim_middle = self._vocabulary.fim_ids
        encode = self._fill_in_escaper.encode_plain
        before = encode(prefix, new_segment=True) if isinstance(prefix, str) else prefix
        after = encode(suffix, new_segment=False)
        return self._with_bos([fim_prefix, *before, fim_suffix, *after, fim_middle])

    def _with_bos(self, tokens: list[int]) -> list[int]:
        """Prepend the BOS token unless the template wrote it: a second one harms the answer."""
        bos = self._vocabulary.bos
        if bos is None or not self._vocabulary.adds_bos or tokens[:1] == [bos]:
            return tokens
        return [bos, *tokens]


def probe_template(source: str | None, vocabulary: Vocabulary) -> TemplateCapabilities:
    if not source:
        raise InvalidRequestError(
            "This model has no chat template. Set `chat_template`, or use a text completion."
        )
    bos, eos = map(vocabulary.token_text, (vocabulary.bos, vocabulary.eos))
    end_tokens = [*map(vocabulary.token_text, vocabulary.end_ids)]
    return TemplateCapabilities(ChatTemplate(source, bos, eos), vocabulary.specials, end_tokens)


def _check_length(prompt: Prompt, context_size: int, param: str) -> Prompt:
    if not prompt.tokens:
        message = "The prompt is empty, and this model has no start token"
        raise InvalidRequestError(message, param=param)
    if len(prompt.tokens) >= context_size:
        raise _too_long_error(len(prompt.tokens), context_size, param)
    return prompt


def _too_long_error(
    length: int, limit: int, param: str, qualifier: str = ""
) -> InvalidRequestError:
    return ContextWindowSizeExceededError(
        f"The prompt is {qualifier}{length} tokens, and the context window of {limit} must hold it"
        " and the answer. Shorten the prompt, or raise `context_window_size`.",
        param=param,
        prompt_tokens=length,
        limit=limit,
    )
