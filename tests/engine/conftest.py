import pytest

from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.template import ChatTemplate
from tests import llama_cpp_source

_NOT_FOR_CHAT = ("-tts", "-ASR", "translategemma")
_CHAT_TEMPLATES = [
    name
    for name in llama_cpp_source.template_names()
    if not any(word in name for word in _NOT_FOR_CHAT)
]


@pytest.fixture(scope="module", params=_CHAT_TEMPLATES)
def capabilities(request):
    """The capabilities of each real chat template in turn."""
    template = ChatTemplate(llama_cpp_source.template(request.param), "<s>", "</s>")
    return TemplateCapabilities(template, ())
