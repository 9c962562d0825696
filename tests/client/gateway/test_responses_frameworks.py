"""LangChain and pydantic-ai on the Responses API."""

import asyncio

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput

LONG = "Snow is falling on Oslo. " * 8
THOUGHT = ["<think>", "Hm.", "</think>"]
OSLO = '{"city": "Oslo"}'


class Place(BaseModel):
    """A schema for answers and tool calls."""

    city: str


@pytest.fixture
def llm(scripted):
    options = {"base_url": scripted.url, "api_key": "unused", "max_retries": 0}
    return ChatOpenAI(model="tiny", use_responses_api=True, **options)


@pytest.fixture
def agent(scripted, monkeypatch):
    """The default for an `openai:` model is the Responses API."""
    monkeypatch.setenv("OPENAI_BASE_URL", scripted.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    return Agent("openai:tiny")


def test_langchain_chats_calls_a_tool_and_parses_a_schema(scripted, llm):
    assert llm.invoke(scripted.prompt(*THOUGHT, "Hello.")).text == "Hello."
    history = [HumanMessage(scripted.call_prompt(("Place", OSLO), before=THOUGHT))]
    [call] = (asked := llm.bind_tools([Place]).invoke(history)).tool_calls
    assert (call["name"], call["args"]) == ("Place", {"city": "Oslo"})
    history += [asked, ToolMessage(scripted.prompt("Snow."), tool_call_id=call["id"])]
    assert llm.bind_tools([Place]).invoke(history).text == "Snow."
    structured = llm.with_structured_output(Place)
    assert structured.invoke(scripted.prompt(OSLO)) == Place(city="Oslo")


def test_langchain_streams_text_and_a_call_through_a_worker_crash(scripted, llm):
    prompt = scripted.call_prompt(("Place", OSLO), before=[*THOUGHT, LONG.strip()])
    stream = llm.bind_tools([Place]).stream(prompt)
    first = next(chunk for chunk in stream if chunk.text)
    scripted.kill_worker()
    answer = sum(stream, first)
    assert (answer.text, answer.tool_calls[0]["args"]) == (LONG.strip(), {"city": "Oslo"})


def test_pydantic_ai_chats_calls_a_tool_and_parses_a_schema(scripted, agent):
    @agent.tool_plain
    def forecast(city: str) -> str:
        return scripted.prompt(f"Snow in {city}.")

    async def run():
        first = await agent.run(scripted.prompt(*THOUGHT, "Hello."))
        assert first.output == "Hello."
        assert first.response.provider_response_id.startswith("resp_")
        call = scripted.call_prompt(("forecast", OSLO), before=THOUGHT)
        second = await agent.run(call, message_history=first.all_messages())
        assert second.output == "Snow in Oslo."
        for prompt, kind in (
            (scripted.call_prompt(("final_result", OSLO)), Place),
            (scripted.prompt(OSLO), NativeOutput(Place)),
        ):
            assert (await agent.run(prompt, output_type=kind)).output == Place(city="Oslo")

    asyncio.run(run())


def test_pydantic_ai_streams_through_a_worker_crash(scripted, agent):
    async def run():
        async with agent.run_stream(scripted.prompt(*THOUGHT, LONG)) as result:
            scripted.kill_worker()
            return "".join([text async for text in result.stream_text(delta=True)])

    assert asyncio.run(run()) == LONG
