import json

import anyio
import jsonschema
import pytest

import stoker
from stoker_protocol.chunks import ChunkAccumulator
from tests import model_families
from tests.kit import HELLO, chat, kill, script, take
from tests.model_families import SCHEMAS, TOOLS
from tests.tiny_models import END

NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
HEAD = '<tool_call>\n{"name": "weather", "arguments":'
PARIS = HEAD + ' {"city": "Paris", "days": 2}}\n</tool_call>'
# A high temperature flattens the random model's distribution, so that every branch is sampled.
FLAT_SAMPLING = {
    "temperature": 5,
    "logit_bias": {END: 25} | dict.fromkeys(b" \t\r\n", -9),
    "max_reasoning_tokens": 3,
}


def ask(client, messages=HELLO, **keywords):
    keywords = {"tools": TOOLS, "seed": 1, "max_tokens": 900} | keywords
    return client.chat.completions.create(messages=messages, **keywords)


def calls_of(choice):
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])
    assert choice.finish_reason == "tool_calls"
    return calls


@pytest.mark.parametrize("family", [*model_families.CALLS, None])
def test_a_required_call_fits_its_schema_and_can_be_answered(client, tmp_path, family):
    client.reload(model_families.write(tmp_path, family)[0])
    answer = ask(client, tool_choice="required", n=16, **FLAT_SAMPLING)
    assert {name for each in answer.choices for name, _ in calls_of(each)} == {"weather", "now"}
    assert {each.message.content for each in answer.choices} == {None}
    ids = [call.id for each in answer.choices for call in each.message.tool_calls]
    assert len(set(ids)) == len(ids)
    message = answer.choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": ""} for c in message.tool_calls]
    lengths = [
        ask(client, [*HELLO, message, *results[:-1], results[-1] | {"content": text}], max_tokens=1)
        for text in ("", "<|im_end|>")
    ]
    assert lengths[1].usage.prompt_tokens - lengths[0].usage.prompt_tokens == len("<|im_end|>")


def test_a_named_function_or_no_parallel_calls_gives_exactly_one_call(client):
    never_ends = {"n": 6, "logit_bias": {END: -100}}
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in ask(client, tool_choice=named, **never_ends).choices:
        assert [name for name, _ in calls_of(choice)] == ["weather"]
    for choice in ask(
        client, tool_choice="required", parallel_tool_calls=False, **never_ends
    ).choices:
        assert len(calls_of(choice)) == 1


def test_streamed_calls_have_one_id_each_and_their_fragments_join(spawn, faults):
    faults()
    client, tokens = spawn(), []
    messages = script("Wait.\n", PARIS, "\n", NOW, END)
    chunks = list(chat(client, messages, tools=TOOLS, stop="Paris", on_token=tokens.append))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    firsts = [(each.index, each.type, each.function.name) for each in deltas if each.id]
    assert firsts == [(0, "function", "weather"), (1, "function", "now")]
    assert len(deltas) > 10
    [choice] = [*map(ChunkAccumulator().add, chunks)][-1].choices
    assert calls_of(choice) == [("weather", {"city": "Paris", "days": 2}), ("now", {})]
    text = {
        part: "".join(t.text for t in tokens if t.part == part) for part in ("content", "tool_call")
    }
    assert text == {"content": "Wait.", "tool_call": f"{PARIS}\n{NOW}"}
    assert choice.message.content == "Wait."


def test_a_call_is_constrained_by_its_schema_once_it_has_begun(spawn, faults, tmp_path):
    faults()
    model, ids = model_families.write(tmp_path, "Hermes", words=[" {}", ' {"city'])
    client, one = spawn(model), {"parallel_tool_calls": False}
    for begun in ([HEAD, ' {"wrong": 1}}'], [HEAD, ids[' {"city']], [ids["<tool_call>"], "Oh"]):
        assert calls_of(ask(client, script(*begun), **one).choices[0])
    straddled = ask(client, script(HEAD, ids[" {}"], END), **one).choices[0]
    assert not straddled.message.tool_calls or calls_of(straddled)


def test_a_call_to_a_function_that_is_not_offered_is_content(spawn, faults):
    faults()
    client = spawn()
    for text, keywords in [
        (PARIS.replace("weather", "other"), {}),
        (PARIS, {"tool_choice": "none"}),  # This model does not know the marker.
        (PARIS, {"tools": None}),
    ]:
        choice = ask(client, script(text, END), **keywords).choices[0]
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


@pytest.mark.parametrize("family", ["Hermes", "Llama 3", "gpt-oss"])
def test_with_tools_and_a_format_the_answer_is_a_call_or_matches_the_format(
    client, tmp_path, family
):
    response_format = {"type": "regex", "regex": r'\{"[a-z]{3}": 1\}'}
    client.reload(model_families.write(tmp_path, family)[0])
    answer = ask(client, response_format=response_format, n=24, **FLAT_SAMPLING)
    assert {each.finish_reason for each in answer.choices} == {"stop", "tool_calls"}
    for each in answer.choices:
        assert calls_of(each) if each.message.tool_calls else json.loads(each.message.content)


def test_tool_calls_are_unchanged_by_a_worker_crash(spawn, tmp_path):
    client = spawn(model_families.write(tmp_path, "Qwen XML")[0])
    keywords = {"tools": TOOLS, "tool_choice": "required", "seed": 3, "ignore_eos": True}
    expected = ask(client, **keywords).choices[0].message.tool_calls
    stream = chat(client, max_tokens=900, **keywords)
    chunks = take(stream, 60)
    kill(client)
    resumed = [*map(ChunkAccumulator().add, [*chunks, *stream])][-1].choices[0].message.tool_calls
    assert [each.function for each in resumed] == [each.function for each in expected]
    assert len({each.id for each in resumed}) == len(expected) > 2


def tool(parameters, **fields):
    """Return the `tools` keyword, with a function `f` that has these parameters."""
    return {
        "tools": [
            TOOLS[1],
            {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}},
        ]
    }


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": arguments}}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"tools": TOOLS * 2}, "two functions named"),
        ({"tools": None, "tool_choice": "required"}, "lacks"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "weather, now"),
        (tool({"type": "string"}), r"tools\[1\].function.parameters` must be an object"),
        (
            tool({"properties": {"a": {"not": {}}}}, strict=True),
            r"tools\[1\].function.parameters.properties.a`",
        ),
        (tool({"properties": {"a": {"type": "string", "maxLength": "x"}}}), "properties.a`"),
        (tool({"properties": {"a": {"anyOf": 3, "enum": 4}}}), "properties.a`"),
        (tool({"properties": {}, "minProperties": 1}, strict=True), "cannot hold `minProperties`"),
        (tool({"properties": {"a": {"const": b"x"}}}), r"properties.a.const` has a value of"),
        (tool({"properties": {b"a": {}}}), r"properties` has a key of the type bytes"),
        (tool({"examples": [0] * 200_000}), "limit of 200000 values"),
        ({"chat_template_kwargs": {"a": [b"x"]}}, r"chat_template_kwargs.a.0` has a value of"),
        ({"response_format": {"type": "json_object", "schema": {"const": b"x"}}}, "type bytes"),
        ({"messages": [{"role": "tool", "tool_call_id": "7", "content": ""}]}, "id '7'"),
        ({"messages": [{"role": "tool", "content": ""}]}, "tool_call_id"),
    ],
)
def test_bad_tools_are_refused(client, tmp_path, keywords, cause):
    client.reload(model_families.write(tmp_path, "Qwen XML")[0])
    with pytest.raises(stoker.InvalidRequestError, match=cause):
        ask(client, **keywords)


def test_act_runs_each_call_once_though_the_worker_dies(spawn, faults):
    faults()
    client, seen = spawn(), []

    def weather(city: str, days: int, unit: str = "c"):
        """The forecast."""
        seen.append((city, days, unit))
        kill(client)
        return script("Sunny", END)[0]["content"]

    def now():
        raise OSError("no clock")

    outcome = client.act(script(NOW, PARIS, END), tools=[weather, now])
    assert (outcome.content, outcome.rounds, outcome.limit_reached) == ("Sunny", 1, False)
    assert seen == [("Paris", 2, "c")]
    roles = [each["role"] for each in outcome.messages]
    assert roles == ["user", "assistant", "tool", "tool", "assistant"]
    assert outcome.messages[2]["content"] == "Error: OSError: no clock"


def test_act_stops_calling_at_its_limit(spawn, faults):
    faults()
    client = spawn()

    async def now():
        await anyio.lowlevel.checkpoint()
        return {"hour": 3}

    outcome = anyio.run(lambda: client.aio.act(script(NOW, END), [now], max_rounds=2))
    results = [each["content"] for each in outcome.messages if each["role"] == "tool"]
    assert (results, outcome.limit_reached) == (['{"hour":3}'] * 2, True)
    with pytest.raises(stoker.InvalidRequestError, match="async"):
        client.act(script(NOW, END), [now])


def tagged(**values):
    """Return a call to `f` in Qwen's XML syntax."""
    written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"


@pytest.mark.parametrize("family", ["Hermes", "Qwen XML"])
def test_arguments_come_in_any_order_and_generated_schemas_work(spawn, faults, tmp_path, family):
    faults()
    properties = {
        "a": {"type": "string", "nullable": True},
        "b": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        "c": {"$ref": "#/properties/d"},
        "d": {"anyOf": [{"not": {}}, {"type": "number", "maximum": 1.7e308}]},
        "e": {},
    }
    values = {"e": "hello", "c": 1.5, "b": 7, "a": "7"}
    as_json = f"<tool_call>{json.dumps({'name': 'f', 'arguments': values})}</tool_call>"
    client = spawn(model_families.write(tmp_path, family)[0])
    messages = script(as_json if family == "Hermes" else tagged(**values), END)
    answer = ask(client, messages, **tool({"properties": properties, "required": ["a"], "x-y": 1}))
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) == values


def test_leading_whitespace_or_a_mention_of_the_marker_does_not_start_a_call(
    spawn, faults, tmp_path
):
    faults()
    model, ids = model_families.write(tmp_path, "Hermes", words=[" yes"])
    client, yes = spawn(model), {"type": "choice", "choices": ["no", "yes"]}
    for opening in (["\nyes"], [" yes"], [ids[" yes"]]):
        assert (
            ask(client, script(*opening), response_format=yes).choices[0].message.content == "yes"
        )
    mention = ask(client, script("Use ", ids["<tool_call>"], " here", END)).choices[0]
    assert mention.message.content == "Use <tool_call> here"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"q": "abcdefg', "abcdefg"),
        ("[1, 2]", "[1, 2]"),
        (r'{"q": "a\ud83d"}', '{"q": "a\ufffd"}'),
        ('{"q": ' + "[" * 600 + "]" * 600 + "}", "[" * 600),
        ("[]", '"arguments": {}'),
    ],
    ids=["cut short", "no object", "half a pair", "deep", "an empty list"],
)
def test_a_broken_call_in_the_history_is_shown_to_the_model(client, arguments, shown):
    messages = called(arguments)["messages"]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Error"})
    assert ask(client, messages, max_tokens=1).choices[0].finish_reason == "length"
    assert shown in client.detokenize(client.tokenize(messages=messages))


CODE = {"type": "string", "enum": ["ab"]}


@pytest.mark.parametrize("family", ["Hermes", "Qwen XML"])
def test_an_unenforceable_schema_is_loosened_unless_it_is_strict(spawn, faults, tmp_path, family):
    faults()
    client = spawn(model_families.write(tmp_path, family)[0])

    def arguments(schema, values, **fields):
        as_json = f"<tool_call>{json.dumps({'name': 'f', 'arguments': values})}</tool_call>"
        messages = script(as_json if family == "Hermes" else tagged(**values), END)
        answer = ask(client, messages, parallel_tool_calls=False, **tool(schema, **fields))
        return json.loads(answer.choices[0].message.tool_calls[0].function.arguments)

    for rule, value in [
        ({"type": "string", "pattern": r"^\bab\b$"}, "ab"),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, "a.b"),
        ({"type": "string", "format": "colour"}, "7"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2]),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1.5),
        ({"$ref": "other.json"}, 3),
        ({"type": "integer", "minimum": 3, "maximum": 2}, 3),
    ]:
        schema = {"properties": {"a": rule, "b": CODE}, "required": ["b"]}
        assert arguments(schema, {"a": value, "b": "xy"}) == {"a": value, "b": "ab"}
        with pytest.raises(stoker.InvalidRequestError, match="cannot be enforced"):
            arguments(schema, {}, strict=True)
    many = {"properties": {f"k{i}": {"type": "string"} for i in range(70)}}
    for schema, values in [
        ({"anyOf": [{"properties": {"a": CODE}}, {"required": ["b"]}]}, {"a": "ab"}),
        ({"properties": {"a": CODE}, "dependentRequired": {"a": ["b"]}}, {"a": "ab"}),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": CODE}}}}, {"a": "ab"}),
        ({"additionalProperties": {"type": "integer"}}, {"x": 1, "y": 2}),
        (many, {"k1": "1", "k69": "2"}),
        ({"type": "object", "properties": [], "required": []}, {}),
        ({"properties": {1: CODE, "b": []}, "required": {}}, {"1": "ab", "b": 2}),
        ([], {}),
    ]:
        assert arguments(schema, values) == values


@pytest.mark.parametrize("family", ["Hermes", "Qwen XML", "Mistral", "gpt-oss"])
def test_tool_choice_none_bans_the_markers_of_a_call(spawn, faults, tmp_path, family):
    faults()
    model, ids = model_families.write(tmp_path, family)
    client = spawn(model)
    marker = {"Mistral": "[TOOL_CALLS]", "gpt-oss": "to=functions"}.get(family, "<tool_call>")
    none = {"tool_choice": "none", "max_tokens": 30}
    spelled = ask(client, script("A ", marker, END), **none).choices[0].message.content
    assert spelled.startswith(f"A {marker[:-1]}")
    assert marker not in spelled
    if marker in ids:
        seen = []
        ask(client, logit_bias={ids[marker]: 100}, on_token=seen.append, **none)
        assert seen
        assert ids[marker] not in [token.id for token in seen]


def test_a_final_call_counts_even_if_the_reasoning_is_not_closed(spawn, faults, tmp_path):
    faults()
    model, ids = model_families.write(tmp_path, "Hermes", "<think>")
    client, marker = spawn(model), ids["<tool_call>"]
    call = [marker, NOW.removeprefix("<tool_call>")]
    for keywords in ({}, {"tool_choice": "required"}):
        for rest, count in ([], 1), (["\n", *call, "\n"], 2), (["\n</think>\n\n"], 1):
            [choice] = ask(client, script("Dark.\n\n", *call, *rest, END), **keywords).choices
            assert calls_of(choice) == [("now", {})] * count
            assert (choice.message.reasoning_content, choice.message.content) == ("Dark.", None)
    for reasoning in (f"{NOW}\nOr not.", NOW, "Use\n<tool_call> later."):
        [choice] = ask(client, script(reasoning, "</think>No", END)).choices
        assert (choice.message.reasoning_content, choice.message.content) == (reasoning, "No")
        assert choice.finish_reason == "stop"
    [mention] = ask(client, script("Use\n", marker, " later.", END)).choices
    assert mention.message.reasoning_content == "Use\n<tool_call> later."
    after_invalid_call = ask(
        client, script(PARIS.replace("2", "0"), END, "</think>", NOW, END)
    ).choices[0]
    assert calls_of(after_invalid_call) == [("now", {})]
