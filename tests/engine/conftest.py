import pytest

from tests import llama_cpp_source
from tests.model_families import capabilities_of


@pytest.fixture(scope="module", params=llama_cpp_source.chat_template_names())
def capabilities(request):
    """The capabilities of each real chat template in turn."""
    return capabilities_of(llama_cpp_source.template(request.param))
