"""`reasoning_effort` turns thinking on and off, in every real template that has a switch."""

import json
from contextlib import closing

import pytest

import stoker
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_engine.prompt.chat import render_chat
from stoker_engine.prompt.template import ChatTemplate
from stoker_protocol.codec import validate
from stoker_protocol.requests import ChatCompletionRequest
from tests import llama_cpp_source
from tests.http_kit import GatewayProcess
from tests.kit import HELLO, only

LEVELS = ["minimal", "low", "medium", "high", "xhigh", "max"]


def switch(name, off, on):
    return {"chat_template_kwargs": {name: off}}, {"chat_template_kwargs": {name: on}}


# For each template with a switch, the request fields that its own text reads as off and as on.
SWITCHES = dict.fromkeys(
    [
        *("Apertus-8B-Instruct", "Bielik-11B-v3.0-Instruct", "GLM-4.6", "GLM-4.7-Flash", "LFM3"),
        *("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "HuggingFaceTB-SmolLM3-3B", "Spark2.5"),
        *("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen-QwQ-32B", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"),
        *("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1", "Reka-Edge"),
        *("deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4", "google-gemma-4-31B-it"),
        *("inclusionai-ling-3.0-flash", "llama-cpp-rwkv-world", "openbmb-MiniCPM5-1B"),
        *("poolside-Laguna-S-2.1", "poolside-Laguna-XS-2.1", "poolside-Laguna-XS.2"),
    ],
    switch("enable_thinking", False, True),
) | {
    "ByteDance-Seed-OSS": switch("thinking_budget", 0, -1),
    "Cohere2MoE": switch("reasoning", False, True),
    "MiniMax-M3": switch("thinking_mode", "disabled", "enabled"),
    "ibm-granite-granite-3.3-2B-Instruct": switch("thinking", False, True),
    "tencent-Hy3": switch("reasoning_effort", "no_think", "high"),
    "thinkingmachines-Inkling": switch("reasoning_effort", 0.0, 0.9),
    "thinkingmachines-Inkling-2-Small": switch("reasoning_effort", 0.0, 0.9),
    "upstage-Solar-Open-100B": switch("reasoning_effort", "low", "high"),
    "NVIDIA-Nemotron-Nano-v2": (
        {"messages": [{"role": "system", "content": "/no_think"}, *HELLO]},
        {},
    ),
    "Kimi-K3": (switch("thinking", False, True)[0], switch("thinking_effort", None, "high")[1]),
    "muse-spark": (
        switch("disable_reasoning", True, False)[0],
        switch("reasoning_effort", None, "high")[1],
    ),
    "deepseek-ai-DeepSeek-V4-Flash-0731": (
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"thinking": True, "reasoning_effort": "high"}},
    ),
    # These cannot stop thinking, so `none` is their lowest level.
    "IFM-K2-Horizon": switch("reasoning_effort", "low", "high"),
    "llm-jp-llm-jp-4.1-8b-thinking": switch("reasoning_effort", "low", "high"),
    "openai-gpt-oss-120b": switch("reasoning_effort", "low", "high"),
    "muse-glimmer": switch("reasoning_strength", "low", "high"),
}


def render(capabilities, **fields):
    body = validate({"messages": HELLO, **fields}, ChatCompletionRequest)
    return render_chat(body, 0, capabilities, lambda text, _: text)


def capabilities_of(source):
    return TemplateCapabilities(ChatTemplate(source, "<s>", "</s>"), ())


def test_every_template_takes_every_effort_and_obeys_it_if_it_has_a_switch(capabilities, request):
    prompts = {each: render(capabilities, reasoning_effort=each) for each in ["none", *LEVELS]}
    if fields := SWITCHES.get(request.node.callspec.params["capabilities"]):
        off, on = (render(capabilities, **each) for each in fields)
        assert prompts["none"] == off != on == prompts["high"]
    else:
        assert set(prompts.values()) == {render(capabilities)}


@pytest.mark.parametrize(
    ("name", "effort", "explicit"),
    [
        ("Qwen-Qwen3-0.6B", "none", {"enable_thinking": True}),
        ("Qwen-Qwen3-0.6B", "high", {"enable_thinking": False}),
        ("deepseek-ai-DeepSeek-V3.1", "high", {"enable_thinking": False}),
        ("deepseek-ai-DeepSeek-V3.1", "none", {"thinking": True}),
        ("ByteDance-Seed-OSS", "high", {"thinking_budget": 512}),
        ("Cohere2MoE", "none", {"reasoning": True}),
        ("Cohere2MoE", "high", {"reasoning_effort": "none"}),
        ("openai-gpt-oss-120b", "none", {"reasoning_effort": "high"}),
    ],
)
def test_explicit_template_variables_win(name, effort, explicit):
    capabilities = capabilities_of(llama_cpp_source.template(name))
    both = render(capabilities, reasoning_effort=effort, chat_template_kwargs=explicit)
    assert both == render(capabilities, chat_template_kwargs=explicit)
    assert both != render(capabilities, reasoning_effort=effort)


def test_a_level_that_a_template_rejects_becomes_the_nearest_and_an_unknown_word_fails():
    capabilities = capabilities_of(llama_cpp_source.template("Kimi-K3"))
    for effort, level in {"minimal": "low", "medium": "high", "xhigh": "max"}.items():
        assert f"`thinking_effort={level}`" in render(capabilities, reasoning_effort=effort)
    with pytest.raises(stoker.InvalidRequestError, match="supported values are low, high"):
        render(capabilities, reasoning_effort="turbo")


def test_a_switch_in_the_system_prompt_keeps_the_callers_own_system_prompt():
    capabilities = capabilities_of(llama_cpp_source.template("NVIDIA-Nemotron-Nano-v2"))
    messages = [{"role": "system", "content": "RULES"}, *HELLO]
    on, off = (render(capabilities, messages=messages, reasoning_effort=e) for e in ("low", "none"))
    assert "RULES" in on
    assert off == on.removesuffix("\n") + "</think>"


def test_each_switch_works_natively_and_through_the_gateway(cleanup, connect, models, tmp_path):
    entries = [
        f'[[models]]\nmodel_id = "{name}"\nmodel = "{models["dense"]}"\n'
        f"overrides.chat_template = '{llama_cpp_source.models_folder()}/templates/{name}.jinja'\n"
        for name in SWITCHES
    ]
    (config := tmp_path / "stoker.toml").write_text("".join(entries))
    gateway = cleanup.enter_context(closing(GatewayProcess("serve", "--config", config)))
    client, short = connect(), {"max_tokens": 2, "logit_bias": only("a")}
    reasons = {"none": set(), "high": set()}
    for name, both in SWITCHES.items():
        for effort, fields in zip(reasons, both, strict=True):
            expected = client.tokenize(model=name, **{"messages": HELLO} | fields)
            assert client.tokenize(model=name, messages=HELLO, reasoning_effort=effort) == expected
            answer = json.loads(gateway.chat(model=name, reasoning_effort=effort, **short).text)
            assert answer["usage"]["prompt_tokens"] == len(expected), name
            if answer["choices"][0]["message"].get("reasoning_content"):
                reasons[effort].add(name)
    assert {"Qwen3.5-4B", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4"} <= reasons["high"]
    assert reasons["none"] <= {"IFM-K2-Horizon"}
    assert client.status().counters.loads == 1
