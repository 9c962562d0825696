"""Builds the prompts of a chat or a text completion."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.chat import render_chat
from stoker_engine.prompt.images import ImageEncoder, Picture, Tile
from stoker_engine.prompt.special_tokens import IMAGE, SpecialTokenEscaper
from stoker_engine.prompt.template import ChatTemplate
from stoker_protocol.errors import ContextWindowSizeExceededError, InvalidRequestError
from stoker_protocol.requests import Body, ChatCompletionRequest, TextPart

_QUICK_TO_TOKENISE = 100_000


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[int, ...] = ()
    """Lengths at which a later prompt is likely to branch off."""
    ending: str = ""
    """The last of a chat's text, where a template may open or close the reasoning."""
    tiles: dict[range, Tile] = field(default_factory=dict)


class PromptBuilder:
    def __init__(
        self, vocabulary: Vocabulary, template: str | None, image_encoder: ImageEncoder
    ) -> None:
        self._image_encoder = image_encoder
        self._vocabulary = vocabulary
        self._source = template

    @cached_property
    def _markers(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._vocabulary, self._source or "")

    @cached_property
    def capabilities(self) -> TemplateCapabilities:
        if not self._source:
            raise InvalidRequestError("This model has no chat template. Use a text completion.")
        bos, eos = map(self._vocabulary.token_text, (self._vocabulary.bos, self._vocabulary.eos))
        return TemplateCapabilities(ChatTemplate(self._source, bos, eos), self._vocabulary.specials)

    def build(self, body: Body, created: int, context_size: int, scope: str) -> Iterator[Prompt]:
        if isinstance(body, ChatCompletionRequest):
            self._refuse_hopeless_chat(body, context_size)
            rendered = render_chat(body, created, self.capabilities, self._markers.hide)
            self._refuse_hopeless(rendered, context_size, "messages")
            pictures = (self._image_encoder.look_at(*each, scope) for each in body.images.items())
            if rendered.count(IMAGE) != len(body.images):
                message = "The model's chat template leaves out a message that has an image"
                raise InvalidRequestError(message, param="messages")
            yield _fitting(self._chat(rendered, pictures, context_size), context_size, "messages")
            return
        for each in body.prompts:
            for text in (each, body.suffix):
                self._refuse_hopeless(text, context_size, "prompt")
            yield _fitting(Prompt(self._completion(each, body.suffix)), context_size, "prompt")

    def _refuse_hopeless(self, text: object, context_size: int, param: str) -> None:
        """Tokenising megabytes takes minutes and cannot be interrupted, so they are sized first."""
        if isinstance(text, str) and len(text) > _QUICK_TO_TOKENISE:
            fewest = len(text) // self._vocabulary.longest_piece
            fewest = max(fewest, self._markers.count(text, up_to=context_size))
            if fewest >= context_size:
                raise _too_long(fewest, context_size, param, "at least ")

    def _refuse_hopeless_chat(self, body: ChatCompletionRequest, context_size: int) -> None:
        """Rendering takes time too. An answer is left out, as its reasoning may be dropped."""
        asked = (part for each in body.messages if each.role != "assistant" for part in each.parts)
        texts = [part.text for part in asked if isinstance(part, TextPart) and part.text.strip()]
        if len(texts) >= context_size:
            raise _too_long(len(texts), context_size, "messages", "at least ")
        self._refuse_hopeless("".join(map(str.strip, texts)), context_size, "messages")

    def _chat(self, rendered: str, pictures: Iterator[Picture], context_size: int) -> Prompt:
        first, *others = rendered.split(IMAGE)
        tokens, tiles = self._with_bos(self._markers.encode(first)), {}
        for text in others:
            if len(tokens) >= context_size:  # Each further image would take time and memory.
                raise _too_long(len(tokens), context_size, "messages", "at least ")
            for piece in next(pictures):
                if isinstance(piece, Tile):
                    tiles[range(len(tokens), len(tokens) + len(piece.tokens))] = piece
                tokens += piece.tokens if isinstance(piece, Tile) else piece
            tokens += self._markers.encode(text)
        if tokens and tokens[-1] < 0:
            raise InvalidRequestError("A prompt cannot end in an image", param="messages")
        turns = [i + 1 for i, token in enumerate(tokens) if token in self._vocabulary.end_ids]
        # After the system prompt, and on both sides of the last message.
        return Prompt(tokens, (*turns[:1], *turns[-2:]), rendered[-64:], tiles)

    def _completion(self, prompt: str | list[int], suffix: str | None) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._vocabulary.encode(prompt, parse_special=True)
        else:
            self._vocabulary.check_ids(tokens := prompt, "prompt")
        if not suffix:
            return self._with_bos(tokens) if isinstance(prompt, str) else tokens
        if self._vocabulary.fim_ids is None:
            message = "`suffix` needs fill-in-the-middle tokens, and this model has none"
            raise InvalidRequestError(message, param="suffix")
        before, after, middle = self._vocabulary.fim_ids
        tail = self._vocabulary.encode_continuation(suffix)
        return self._with_bos([before, *tokens, after, *tail, middle])

    def _with_bos(self, tokens: list[int]) -> list[int]:
        """Many templates write the BOS themselves, and a second one harms the answer."""
        bos = self._vocabulary.bos
        if bos is None or not self._vocabulary.adds_bos or tokens[:1] == [bos]:
            return tokens
        return [bos, *tokens]


def _fitting(prompt: Prompt, context_size: int, param: str) -> Prompt:
    if not prompt.tokens:
        message = "The prompt is empty, and this model has no start token"
        raise InvalidRequestError(message, param=param)
    if len(prompt.tokens) >= context_size:
        raise _too_long(len(prompt.tokens), context_size, param)
    return prompt


def _too_long(length: int, limit: int, param: str, bound: str = "") -> InvalidRequestError:
    return ContextWindowSizeExceededError(
        f"The prompt is {bound}{length} tokens, and the context window of {limit} must hold it"
        " and the answer. Shorten the prompt, or raise `context_window_size`.",
        param=param,
        prompt_tokens=length,
        limit=limit,
    )
