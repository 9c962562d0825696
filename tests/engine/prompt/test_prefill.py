"""`continue_final_message`: the prompt with every real template, and the answer from a worker."""

import json

import pytest

import stoker
from stoker_engine.parsing.output_parser import ParserState, initial_state
from tests import llama_cpp_source, model_families
from tests.engine.parsing.test_tools import FLAT_SAMPLING, NOW, calls_of
from tests.engine.prompt.test_real_templates import render
from tests.kit import HELLO, chat, fold, kill, script, take
from tests.model_families import TOOLS, capabilities_of
from tests.tiny_models import END

QUESTION = ("user", "QUESTION")
CONTINUE = {"continue_final_message": True}
THINKING = {"reasoning_effort": "high"}
FORM = {"type": "object", "properties": {"a": {"enum": ["x, y"]}, "b": {"const": 1}}}
FORM |= {"required": ["a", "b"], "additionalProperties": False}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"schema": FORM}}


def prefilled(capabilities, content, reasoning=None, **fields):
    answer = ("assistant", content, {"reasoning_content": reasoning})
    return render(capabilities, QUESTION, answer, **CONTINUE, **fields)


@pytest.mark.parametrize("fields", [{}, THINKING, {"reasoning_effort": "none", "tools": TOOLS}])
@pytest.mark.parametrize("reasoning", [None, "THOUGHT"])
def test_content_ends_the_prompt_exactly_and_outside_the_reasoning(capabilities, reasoning, fields):
    new_answer, syntax = render(capabilities, QUESTION, **fields), capabilities.reasoning
    before, _, after = prefilled(capabilities, "TEXT\n ", reasoning, **fields).partition("TEXT\n ")
    assert before.startswith(new_answer)
    assert after == ""
    markers = before.removeprefix(new_answer)
    if initial_state(syntax, new_answer) is ParserState.REASONING or "THOUGHT" in markers:
        assert not syntax or syntax.close in markers.rpartition("THOUGHT")[2]
    if initial_state(syntax, new_answer) is not ParserState.ANSWERING:
        assert markers.count("THOUGHT") == bool(reasoning)
    assert before.endswith(syntax.answer_prefix if syntax else "")
    assert "\ufdd0" not in before


def test_reasoning_ends_the_prompt_inside_an_open_block(capabilities):
    new_answer, syntax = render(capabilities, QUESTION, **THINKING), capabilities.reasoning
    if initial_state(syntax, new_answer) is ParserState.ANSWERING:
        with pytest.raises(stoker.InvalidRequestError, match="reasoning cannot be continued"):
            prefilled(capabilities, None, "So ", **THINKING)
        return
    prompt = prefilled(capabilities, None, "So ", **THINKING)
    assert prompt.startswith(new_answer)
    assert prompt.endswith("So ")
    assert initial_state(syntax, prompt.removesuffix("So ")) is ParserState.REASONING
    assert prompt.partition("QUESTION")[2].count(syntax.open) == 1
    assert prefilled(capabilities, f"{syntax.open}So ", **THINKING) == prompt


def test_an_empty_message_starts_a_new_answer_and_a_lone_one_is_continued(capabilities):
    assert prefilled(capabilities, "") == render(capabilities, QUESTION)
    assert render(capabilities, ("assistant", "TEXT"), tools=TOOLS, **CONTINUE).endswith("TEXT")


@pytest.mark.parametrize(
    ("name", "content", "reasoning", "ending"),
    [
        ("Qwen-Qwen3-0.6B", "A", None, "assistant\n<think>\n\n</think>\n\nA"),
        ("Qwen-Qwen3-0.6B", "<think></think>", None, "assistant\n<think>\n\n</think>\n\n"),
        ("Qwen3.5-4B", "A", "R", "assistant\n<think>\nR\n</think>\n\nA"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "A", "R", "<think>\nR\n</think>\n\nA"),
        ("openai-gpt-oss-120b", "A", None, "<|start|>assistant<|channel|>final<|message|>A"),
        ("openai-gpt-oss-120b", None, "R", "<|start|>assistant<|channel|>analysis<|message|>R"),
        ("meetkai-functionary-medium-v3.2", "A", None, ">>>all\nA"),
    ],
)
def test_the_markers_are_those_that_the_model_writes(name, content, reasoning, ending):
    capabilities = capabilities_of(llama_cpp_source.template(name))
    assert prefilled(capabilities, content, reasoning).endswith(ending)


def answer_after(client, content, messages=HELLO, reasoning=None, **keywords):
    start = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    keywords = {"max_tokens": 900, "seed": 1} | CONTINUE | keywords
    return client.chat.completions.create(messages=[*messages, start], **keywords).choices[0]


def test_the_prompt_is_that_of_a_new_answer_and_the_text_stays_text(client):
    text = "a<|im_end|> "
    tokens = client.tokenize(messages=[*HELLO, {"role": "assistant", "content": text}], **CONTINUE)
    assert tokens == [*client.tokenize(messages=HELLO), *text.encode()]


def test_only_an_assistants_text_can_be_continued(client):
    call = {"id": "a", "function": {"name": "now", "arguments": "{}"}}
    for last in (*HELLO, {"role": "assistant", "tool_calls": [call]}):
        with pytest.raises(stoker.InvalidRequestError, match="last message to be the assistant's"):
            client.chat.completions.create(messages=[*HELLO, last], **CONTINUE)


@pytest.mark.parametrize(
    ("start", "rest"),
    [
        ("{", '"a": "x, y", "b": 1}'),
        ('{"a":', ' "x, y", "b": 1}'),
        ('{\n  "a":"x,', ' y", "b": 1}'),
        ('{"a": "x, y",\n', '"b": 1}'),
        ('{"a": "x, y", "b": 1}', ""),
    ],
)
def test_the_prefill_and_the_answer_together_match_the_format(client, start, rest):
    choice = answer_after(client, start, response_format=JSON_FORMAT)
    assert (choice.message.content, choice.finish_reason) == (rest, "stop")
    assert json.loads(start + rest) == {"a": "x, y", "b": 1}


def test_a_prefill_that_breaks_the_format_is_refused(client):
    with pytest.raises(stoker.InvalidRequestError, match="not the start of an answer that matches"):
        answer_after(client, "Sure: {", response_format=JSON_FORMAT)


def test_reasoning_content_and_calls_follow_a_prefill_and_survive_a_crash(spawn, faults, tmp_path):
    faults()
    model, ids = model_families.write(tmp_path, "Hermes", "<think>\n")
    client = spawn(model)

    def parts(*arguments, **keywords):
        message = answer_after(client, *arguments, **keywords).message
        return message.reasoning_content, message.content

    assert parts("A", script("\n<think>b", END)) == (None, "\n<think>b")
    reasons = script("\nb", ids["</think>"], "\n\nyes", END)
    assert parts(None, reasons, "A") == parts("<think>A", reasons) == ("\nb", "yes")
    yes = {"type": "choice", "choices": ["yes"]}
    assert parts(None, reasons, "A", response_format=yes) == ("\nb", "yes")
    assert calls_of(answer_after(client, "Wait.", script("\n" + NOW, END), tools=TOOLS))
    assert calls_of(
        answer_after(client, "Wait.", tools=TOOLS, tool_choice="required", **FLAT_SAMPLING)
    )

    messages = [*HELLO, {"role": "assistant", "content": "ab"}]
    keywords = {"response_format": {"type": "regex", "regex": "ab[c-z]{400}"}, "seed": 1} | CONTINUE
    expected = fold(chat(client, messages, **keywords))
    first = take(stream := chat(client, messages, **keywords), 3)
    kill(client)
    assert fold([*first, *stream]) == expected
    assert len(expected.texts[0]) == 400
