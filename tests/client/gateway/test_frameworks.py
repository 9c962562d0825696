"""LangChain and pydantic-ai, as clients of each of the gateway's APIs."""

import pydantic_ai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.ollama import OllamaModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.client.gateway.conftest import LONG_TEXT, OSLO, Place, weather

LANGCHAIN_MODELS = {
    "chat completions": lambda url: ChatOpenAI(
        model="tiny", base_url=f"{url}/v1", api_key="unused", max_retries=0, stream_usage=True
    ),
    "anthropic": lambda url: ChatAnthropic(
        model="tiny", base_url=url, api_key="unused", max_retries=0
    ),
    "ollama": lambda url: ChatOllama(model="tiny", base_url=url, validate_model_on_init=True),
}
PYDANTIC_AI_MODELS = {
    "chat completions": lambda url: OpenAIChatModel(
        "tiny", provider=OpenAIProvider(f"{url}/v1", "unused")
    ),
    "anthropic": lambda url: AnthropicModel(
        "tiny", provider=AnthropicProvider(base_url=url, api_key="unused")
    ),
    "ollama": lambda url: OllamaModel("tiny:latest", provider=OllamaProvider(f"{url}/v1")),
}


@pytest.mark.parametrize("api", LANGCHAIN_MODELS)
def test_langchain_chats_streams_calls_tools_and_fills_a_schema(scripted, api):
    llm = LANGCHAIN_MODELS[api](scripted.root)
    assert llm.invoke(scripted.prompt("Hi")).text == "Hi"
    question, with_tools = scripted.call_prompt(OSLO), llm.bind_tools([weather])
    (call,) = (asked := with_tools.invoke(question)).tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": scripted.prompt("Rain")}
    assert with_tools.invoke([question, asked, result]).text == "Rain"
    structured = llm.with_structured_output(Place, method="json_schema")
    assert structured.invoke(scripted.prompt('{"city": "Oslo"}')) == Place(city="Oslo")
    stream = llm.stream(scripted.prompt(LONG_TEXT))
    answer = next(each for each in stream if each.text)
    scripted.kill_worker()
    answer = sum(stream, answer)
    assert (answer.text, answer.usage_metadata["output_tokens"]) == (LONG_TEXT, len(LONG_TEXT) + 1)


def test_langchain_embeds_through_ollamas_api(scripted):
    vector = OllamaEmbeddings(model="embedder", base_url=scripted.root).embed_query("a cat")
    (native,) = scripted.native.embeddings.create(model="embedder", input="a cat").data
    assert vector == pytest.approx(native.embedding)


@pytest.mark.parametrize("api", PYDANTIC_AI_MODELS)
def test_pydantic_ai_chats_streams_calls_tools_and_fills_a_schema(scripted, api):
    agent = pydantic_ai.Agent(PYDANTIC_AI_MODELS[api](scripted.root))
    assert agent.run_sync(scripted.prompt("Hi")).output == "Hi"
    fill = scripted.call_prompt(("final_result", '{"city": "Oslo"}'))
    assert agent.run_sync(fill, output_type=Place).output == Place(city="Oslo")

    @agent.tool_plain
    def weather(city: str) -> str:
        return scripted.prompt(f"Rain in {city}")

    assert agent.run_sync(scripted.call_prompt(OSLO)).output == "Rain in Oslo"
    stream = agent.run_stream_sync(scripted.prompt(LONG_TEXT)).stream_text(delta=True)
    first = next(stream)
    scripted.kill_worker()
    assert first + "".join(stream) == LONG_TEXT
