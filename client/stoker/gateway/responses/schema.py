"""The types of a Responses request, as far as a local model can act on them."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from stoker_protocol.formats import FunctionName
from stoker_protocol.requests import ImagePart, TopLogprobs

Json = dict[str, Any]

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_PACKED_REASONING_PREFIX = "stoker-1:"


class Part(Struct, omit_defaults=True):
    """A text, a refusal or an image in a message or in a tool's output."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def __post_init__(self) -> None:
        if self.type == "input_image":
            ImagePart(self.image_url or "")  # Constructing it validates the URL.
        elif self.type not in (*_TEXT_PARTS, "refusal"):
            raise ValueError(f"Stoker reads text and images, but not {self.type!r:.80} parts")
        elif self.text is None and self.refusal is None:
            raise ValueError("Object missing required field `text`")


class OutputPart(Part):
    """A part of a tool's output. An agent keeps it in its history, so it is never refused."""

    def __post_init__(self) -> None:
        pass

    @property
    def is_readable(self) -> bool:
        with suppress(ValueError):
            super().__post_init__()
            return True
        return False


class ToolFormat(Struct, omit_defaults=True):
    """What a custom tool's input must look like."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Tool(Struct, omit_defaults=True):
    """A function, a custom tool, a namespace of those, or a tool that only OpenAI can run."""

    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    format: ToolFormat | None = None
    tools: "list[Tool]" = []

    def __post_init__(self) -> None:
        if self.name is None and not self.is_hosted:
            raise ValueError("Object missing required field `name`")

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")


class ToolChoice(Struct):
    """A `tool_choice` that names one tool, or with `allowed_tools` several."""

    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ToolChoice]" = []


class Message(Struct, tag="message"):
    """A message item."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] = ""


class Reasoning(Struct, tag="reasoning"):
    """An earlier answer's reasoning. Clients differ in which of the three forms they keep."""

    content: list[Part] = []
    summary: list[Part] = []
    encrypted_content: str = ""

    @staticmethod
    def pack(text: str) -> str:
        """Return `encrypted_content`. It is only encoded, as its reader has the plain text too."""
        return _PACKED_REASONING_PREFIX + base64.b64encode(text.encode()).decode()

    @property
    def text(self) -> str:
        if self.encrypted_content.startswith(_PACKED_REASONING_PREFIX):
            with suppress(ValueError):
                packed = self.encrypted_content.removeprefix(_PACKED_REASONING_PREFIX)
                return base64.b64decode(packed, validate=True).decode()
        return "\n\n".join(part.text or "" for part in self.content or self.summary)


class FunctionCall(Struct, tag="function_call"):
    """An earlier call to a function."""

    call_id: str
    name: str
    arguments: str = ""
    namespace: str | None = None


class CustomToolCall(Struct, tag="custom_tool_call"):
    """An earlier call to a custom tool."""

    call_id: str
    name: str
    input: str = ""
    namespace: str | None = None


class FunctionOutput(Struct, tag="function_call_output"):
    """What a function returned."""

    call_id: str = ""
    output: str | list[OutputPart] = ""


class CustomToolOutput(FunctionOutput, tag="custom_tool_call_output"):
    """What a custom tool returned."""


class AdditionalTools(Struct, tag="additional_tools"):
    """Tools that are offered among the input items. Codex sends all of its tools this way."""

    tools: list[Tool]


class ItemReference(Struct, tag="item_reference"):
    """Stands for an output item of a stored response."""

    id: str


class UnsupportedItem(Struct, tag="unsupported"):
    """Takes the place of any other item, so that an error still gives the right index."""

    kind: str


Item = (
    Message
    | Reasoning
    | FunctionCall
    | CustomToolCall
    | FunctionOutput
    | CustomToolOutput
    | AdditionalTools
    | ItemReference
    | UnsupportedItem
)
_ITEM_TYPES = {each.__struct_config__.tag for each in get_args(Item) if each is not UnsupportedItem}


class TextConfig(Struct):
    """The `text` field."""

    format: Json | None = None


class ReasoningConfig(Struct):
    """The `reasoning` field."""

    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(Struct):
    """The fields that differ from a chat completion's in name or form."""

    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    include: list[str] = []
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    top_logprobs: TopLogprobs = 0
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"


def tag_item(item: Any) -> Any:
    """Give a raw item a `type` that `Item` has, and drop its null fields."""
    if not isinstance(item, dict):
        return item
    fields = {name: value for name, value in item.items() if value is not None}
    is_reference = fields.keys() == {"id"}
    kind = str(fields.setdefault("type", "item_reference" if is_reference else "message"))
    return fields if kind in _ITEM_TYPES else {"type": "unsupported", "kind": kind}
