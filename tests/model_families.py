"""Small chat templates in the main model families' tool call syntaxes, and tools to call."""

from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.template import ChatTemplate
from tests import llama_cpp_source, tiny_models

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 8},
        "unit": {"enum": ["c", "f"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "description": "The time"}},
]
SCHEMAS = {"weather": WEATHER, "now": {"type": "object", "maxProperties": 0}}

_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
CALLS = {
    "Hermes": f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON}}}\n</tool_call>',
    "Qwen XML": f"<tool_call>\n<function={_NAME}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "Llama 3": f'{{"name": "{_NAME}", "parameters": {_JSON}}}',
    "Mistral": f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}",
    "Kimi K2": "{% if loop.first %}<|tool_calls_section_begin|>{% endif %}<|tool_call_begin|>"
    f"functions.{_NAME}:{{{{ loop.index0 }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
    "{% if loop.last %}<|tool_calls_section_end|>{% endif %}",
    "gpt-oss": f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}",
}
MARKERS = {
    "Hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "Mistral": ["[TOOL_CALLS]", "[ARGS]"],
    "gpt-oss": ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"],
}


def capabilities_of(source):
    template = ChatTemplate(source, "<s>", "</s>")
    return TemplateCapabilities(template, (), llama_cpp_source.END_TOKENS)


def template(family, ending="", calls=CALLS):
    """Return a chat template in this family's syntax, whose prompt ends with `ending`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{calls[family]}{{% endfor %}}<|im_end|>\n"
        f"{{% endfor %}}<|im_start|>assistant\n{ending}"
        + ("{# <|channel|>analysis<|message|> #}" if family == "gpt-oss" else "")
    )


def write(folder, family, ending="", words=()):
    """Write a tiny model. Return its path, and the token ids of its markers and `words`."""
    markers = MARKERS.get(family, [])
    options = {"template": template(family, ending)} if family else {}
    path = tiny_models.write(folder / "model.gguf", markers=markers, words=words, **options)
    return path, {text: at for at, text in enumerate([*markers, *words], tiny_models.VOCABULARY)}
