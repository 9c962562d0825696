"""The Responses API, through OpenAI's SDK with strict validation, and as Codex uses it."""

import base64
import io
import json
from itertools import groupby

import openai
import pytest
from PIL import Image
from pydantic import BaseModel

from tests.http_kit import error_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORECAST = {"type": "function", "name": "forecast", "parameters": CITY, "strict": False}
OSLO = ("forecast", '{"city": "Oslo"}')
THOUGHT = ["<think>", "Hm.", "</think>"]
LONG = "Snow is falling on Oslo. " * 8
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /[^\\n]*/ "\\n"'},
}


class Place(BaseModel):
    """A schema for answers and tool calls."""

    city: str


@pytest.fixture
def responses(scripted):
    with scripted.sdk() as sdk:
        yield sdk.responses


def fold(events):
    """Check that a stream's events add up to its last response, and return that."""
    events = list(events)
    assert [each.sequence_number for each in events] == [*range(len(events))]
    assert [each.type for each in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    about_items = [each for each in events if hasattr(each, "output_index")]
    runs = [[*run] for _, run in groupby(about_items, lambda each: each.output_index)]
    for item, (added, *inner, done) in zip(response.output, runs, strict=True):
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {each.item_id for each in inner} == {item.id}
        deltas = [e.delta for e in inner if e.type.endswith(".delta") and "summary" not in e.type]
        assert "".join(deltas) == text_of(item)
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def outline(response):
    return [(item.type, text_of(item)) for item in response.output]


@pytest.fixture(params=["whole", "streamed"])
def create(request, responses):
    def run(prompt, model="tiny", **fields):
        stream = request.param == "streamed"
        result = responses.create(model=model, input=prompt, stream=stream, **fields)
        return fold(result) if stream else result

    return run


def post(gateway, path="/v1/responses", **body):
    return gateway.fetch(path, {"model": "tiny", "input": "Hi", "max_output_tokens": 1} | body)


def raw_events(response):
    blocks = [block.split("\n") for block in response.text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {each['type']}" for each in events]
    return events


def user(text):
    return {"role": "user", "content": text}


def result_of(call, output):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def is_cached(earlier, later):
    """Whether a prompt repeated an earlier prompt and all of its answer, token for token."""
    return later.usage.input_tokens_details.cached_tokens >= earlier.usage.total_tokens - 1


def test_an_answer_has_its_reasoning_text_and_usage(scripted, create):
    prompt = scripted.prompt(*THOUGHT, "Hé!")
    response = create(prompt, instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert outline(response) == [("reasoning", "Hm."), ("message", "Hé!")]
    assert (response.status, response.model, response.output_text) == ("completed", "tiny", "Hé!")
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    messages = [{"role": "system", "content": "Be brief."}, user(prompt)]
    usage = scripted.native.chat.completions.create(model="tiny", messages=messages).usage
    assert response.usage.input_tokens == usage.prompt_tokens
    assert response.usage.output_tokens == usage.completion_tokens
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert outline(create(scripted.prompt())) == [("message", "")]


def test_a_cut_off_answer_or_call_is_incomplete(scripted, create):
    response = create(scripted.prompt("abcdef"), max_output_tokens=3)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.output_text, response.incomplete_details.reason) == (
        "abc",
        "max_output_tokens",
    )
    response = create(scripted.call_prompt(OSLO), tools=[FORECAST], max_output_tokens=42)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")


def test_calls_and_their_results_repeat_the_cached_prompt(scripted, create):
    history = [user(scripted.call_prompt(OSLO, before=["Wait."]))]
    first = create(history, tools=[FORECAST], store=False)
    assert outline(first) == [("message", "Wait."), ("function_call", OSLO[1])]
    history += [*first.output, result_of(first.output[1], scripted.prompt("Snow."))]
    second = create(history, tools=[FORECAST])
    assert second.output_text == "Snow."
    assert is_cached(first, second)


def test_tool_choice_limits_the_calls(scripted, create):
    tools = [FORECAST, FORECAST | {"name": "map"}]
    both = scripted.call_prompt(OSLO, ("map", OSLO[1]))
    assert [call.name for call in create(both, tools=tools).output] == ["forecast", "map"]
    assert len(create(both, tools=tools, parallel_tool_calls=False).output) == 1
    named = {"type": "function", "name": "map"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        response = create(both, tools=tools, tool_choice=choice, max_output_tokens=40)
        assert [call.name for call in response.output] == ["map"]


def test_namespaces_custom_tools_and_additional_tools_work_as_codex_sends_them(scripted, create):
    namespaces = [
        {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]},
        {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [FORECAST]},
    ]
    offer = {"type": "additional_tools", "role": "developer", "tools": namespaces}
    calls = [("sky__forecast", OSLO[1]), ("patch", r'{"input": "+say \"é\"\n"}')]
    for call, text in zip(calls, [OSLO[1], '+say "é"\n'], strict=True):
        history = [offer, user(scripted.call_prompt(call))]
        [item] = (first := create(history)).output
        assert (item.namespace, item.name) in (("sky", "forecast"), ("functions", "patch"))
        assert text_of(item) == text
        second = create([*history, item, result_of(item, scripted.prompt("Done."))])
        assert second.output_text == "Done."
        assert is_cached(first, second)
    both = create(scripted.call_prompt(OSLO), tools=[*namespaces, FORECAST])
    assert (both.output[0].namespace, both.output[0].name) == (None, "forecast")


def test_reasoning_returns_to_the_model_in_each_form(scripted, responses, serve, tmp_path):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    prompt = scripted.prompt(*THOUGHT, "Yes.")
    events = [*responses.create(model="tiny", input=prompt, stream=True, **asked)]
    item = fold(events).output[0].to_dict()
    assert "".join(e.delta for e in events if e.type.endswith("summary_text.delta")) == "Hm."
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    )
    entry = '[[models]]\nmodel_id = "shows"\nmodel = "tiny"'
    gateway = serve(toml=f'{entry}\noverrides.chat_template = "{template}"')
    for form in ("content", "summary", "encrypted_content"):
        answer = [{"type": "reasoning", form: item[form]}, {"role": "assistant", "content": "b"}]
        history = [user("a"), *answer, user("c")]
        counted = post(gateway, "/v1/responses/input_tokens", model="shows", input=history)
        assert json.loads(counted.text)["input_tokens"] == len("aHm.bc")


def test_the_helpers_parse_a_schema_and_a_call_through_a_worker_crash(scripted, responses):
    answer = json.dumps({"city": LONG})
    parsed = responses.parse(model="tiny", input=scripted.prompt(answer), text_format=Place)
    assert parsed.output_parsed == Place(city=LONG)
    tools = [openai.pydantic_function_tool(Place, name="forecast")]
    call = scripted.call_prompt(("forecast", json.dumps({"city": LONG})))
    for fields in (
        {"input": scripted.prompt(answer), "text_format": Place},
        {"input": call, "tools": tools},
    ):
        with responses.stream(model="tiny", **fields) as stream:
            next(event for event in stream if event.type.endswith(".delta"))
            scripted.kill_worker()
            response = stream.get_final_response()
        assert (response.output_parsed or response.output[0].parsed_arguments) == Place(city=LONG)


def test_a_format_is_enforced(create):
    schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"]}
    text = {
        "format": {
            "type": "json_schema",
            "name": "a",
            "schema": schema | {"additionalProperties": False},
        }
    }
    assert json.loads(create("Hi", model="small", text=text).output_text) == {"ok": 1}


def test_a_stream_has_every_event_once_after_a_worker_crash(scripted, responses):
    stream = responses.create(model="tiny", input=scripted.prompt(*THOUGHT, LONG), stream=True)
    events = [next(stream) for _ in range(15)]
    scripted.kill_worker()
    response = fold([*events, *stream])
    assert outline(response) == [("reasoning", "Hm."), ("message", LONG)]
    assert responses.retrieve(response.id) == response


def test_logprobs_cover_the_text(scripted, create):
    [_, message] = create(scripted.prompt(*THOUGHT, "abc"), top_logprobs=2).output
    logprobs = [each for each in message.content[0].logprobs if each.token.isalpha()]
    assert [(each.token, len(each.top_logprobs)) for each in logprobs] == [(c, 2) for c in "abc"]


def test_images_reach_the_model_from_a_user_and_from_a_tool(responses):
    Image.new("RGB", (40, 30)).save(data := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    image, text = {"type": "input_image", "image_url": url}, {"type": "input_text", "text": "a"}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}

    def length(model, said, returned):
        result = {"type": "function_call_output", "call_id": "1", "output": returned}
        fields = {"model": model, "input": [user(said), call, result]}
        counted = responses.input_tokens.count(**fields).input_tokens
        assert responses.create(**fields, max_output_tokens=1).usage.input_tokens == counted
        return counted

    plain = length("vision", [text], [text])
    assert (
        length("vision", [text, image], [text]) == length("vision", [text], [text, image]) > plain
    )
    # A model without vision is told of a tool's image, so that an agent's session can go on.
    assert length("tiny", [text], [text, image]) > length("tiny", [text], [text])


def test_a_stored_response_can_be_continued_read_and_deleted(scripted, create, responses):
    first = create(scripted.call_prompt(OSLO), tools=[FORECAST])
    assert responses.retrieve(first.id) == first
    result = result_of(first.output[0], scripted.prompt("Snow."))
    second = create([result], previous_response_id=first.id, tools=[FORECAST])
    assert (second.output_text, second.previous_response_id) == ("Snow.", first.id)
    assert is_cached(first, second)
    responses.delete(first.id)
    assert is_cached(
        second, create(scripted.prompt(), previous_response_id=second.id, tools=[FORECAST])
    )
    for gone in (first.id, create(scripted.prompt(), store=False).id):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match="is not stored"):
                action(gone)
        with pytest.raises(openai.BadRequestError) as refusal:
            create("Hi", previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"


def test_instructions_are_not_inherited_and_items_can_be_referred_to(scripted, responses):
    prompt = scripted.prompt("Yes.")
    first = responses.create(model="tiny", input=prompt, instructions="Be brief.")

    def count(*items, **fields):
        return responses.input_tokens.count(model="tiny", input=items, **fields).input_tokens

    written = count(user(prompt), {"role": "assistant", "content": "Yes."}, user("Why?"))
    assert count(user("Why?"), previous_response_id=first.id) == written
    for reference in (
        {"id": first.output[0].id},
        {"type": "item_reference", "id": first.output[0].id},
    ):
        assert count(user(prompt), reference, user("Why?")) == written


def test_a_response_is_private_to_its_key_and_its_history_counts_as_its_size(serve):
    keys = 'http.keys = [{name = "ada", key = "a"}, {name = "bob", key = "b"}]'
    gateway = serve(toml=f"{keys}\nlimits.max_frame_bytes = 6000")
    ada, bob = (gateway.sdk(api_key=key).responses for key in "ab")
    fields = {"model": "tiny", "max_output_tokens": 4, "extra_body": {"logit_bias": {97: 100}}}
    first = ada.create(input="x" * 3000, **fields)
    for action in (bob.retrieve, bob.delete):
        with pytest.raises(openai.NotFoundError):
            action(first.id)
    for borrowed in ({"previous_response_id": first.id}, {"input": [{"id": first.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="is not stored for this API key"):
            bob.create(**borrowed, **fields)
    assert ada.retrieve(first.id).output_text == "aaaa"
    with pytest.raises(openai.APIStatusError, match="max_frame_bytes"):
        ada.create(input="x" * 3000, previous_response_id=first.id, **fields)


def test_a_full_context_is_a_status_or_the_event_on_which_codex_compacts(scripted, responses):
    fields = {"model": "small", "input": "x" * 300}
    error = error_of(post(scripted, **fields))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    *_, failed = raw_events(post(scripted, **fields, stream=True))
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="context window") as raised:
        list(responses.create(**fields, stream=True))
    assert raised.value.code == "context_length_exceeded"


def test_a_long_prefill_sends_real_events(serve, faults):
    faults(seconds_per_token=0.01)
    gateway = serve().wait_until_ready()
    types = [each["type"] for each in raw_events(post(gateway, input="x" * 400, stream=True))]
    assert types[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    assert (types.count("response.created"), types[-1]) == (1, "response.incomplete")


def test_what_has_no_effect_is_named_in_a_header(scripted):
    inert = {
        "client_metadata": {"a": "b"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "service_tier": "auto",
        "text": {"verbosity": "low"},
        "truncation": "disabled",
        "top_p": 0,
        "tools": None,
    }
    accepted = post(scripted, **inert)
    assert (accepted.status, accepted.getheader("x-stoker-ignored")) == (200, None)
    orphan = {"type": "function_call_output", "call_id": "trimmed", "output": "a"}
    items = [{"type": "web_search_call", "id": "ws"}, orphan, user("Hi")]
    response = post(scripted, input=items, tools=[{"type": "web_search"}], truncation="auto", n=2)
    names = {"input.web_search_call", "tools.web_search", "truncation", "n"}
    assert (response.status, {*response.getheader("x-stoker-ignored").split(", ")}) == (200, names)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"background": True, "store": False}, "store", "must be stored"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"input": []}, "input", "no message"),
        ({"input": [user("a"), {"role": "robot"}]}, "input[1].role", "Choose from"),
        ({"input": [{"id": "msg_1_0"}]}, "input", "is not stored"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0]", "input_file"),
        (
            {"input": [user([{"type": "input_image", "file_id": "f"}])]},
            "input[0].content[0]",
            "data URL",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"reasoning": "high"}, "reasoning", "object"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format", "yaml"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [FORECAST, FORECAST]}, "tools", "Two tools"),
        ({"temperature": -1}, "temperature", ">= 0"),
    ],
)
def test_a_bad_request_names_its_field(scripted, fields, param, cause):
    response = post(scripted, **fields, stream=True)
    assert (response.status, error_of(response)["param"]) == (400, param)
    assert cause in error_of(response)["message"]
