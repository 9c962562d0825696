"""Background responses, through OpenAI's SDK with strict validation."""

import json
from itertools import islice

import openai
import pytest

from tests.client.gateway.test_responses import FORECAST, OSLO, THOUGHT, fold
from tests.kit import ENDLESS, eventually, only

KEYS = '[http]\nkeys = [{ name = "ann", key = "ann-key" }, { name = "bob", key = "bob-key" }]'


@pytest.fixture
def responses(scripted):
    with scripted.sdk() as sdk:
        yield sdk.responses


def ended(responses, response_id):
    def if_ended():
        response = responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return eventually(if_ended)


def test_a_response_is_polled_streamed_from_any_event_and_deleted(scripted, responses):
    prompt = scripted.call_prompt(OSLO, before=THOUGHT)
    queued = responses.create(model="tiny", input=prompt, tools=[FORECAST], background=True)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    done = ended(responses, queued.id)
    assert [item.type for item in done.output] == ["reasoning", "function_call"]
    assert (done.status, done.output[1].name, done.output[1].arguments) == ("completed", *OSLO)
    events = list(responses.retrieve(queued.id, stream=True))
    assert fold(events) == done == responses.cancel(queued.id)
    for number in (0, 7, len(events) - 1):
        rest = responses.retrieve(queued.id, stream=True, starting_after=number)
        assert list(rest) == events[number + 1 :]
    assert scripted.fetch(f"/v1/responses/{queued.id}?stream=true&starting_after=x").status == 400
    assert queued.id not in [each.name for each in scripted.native.answers.list()]
    responses.delete(queued.id)
    for method in (responses.retrieve, responses.cancel, responses.delete):
        with pytest.raises(openai.NotFoundError):
            method(queued.id)


def test_cancelling_ends_a_response_and_its_stream(responses):
    stream = responses.create(input="Hi", background=True, stream=True, extra_body=ENDLESS)
    events = list(islice(stream, 9))
    response_id = events[0].response.id
    assert responses.retrieve(response_id).status == "in_progress"
    cancelled = responses.cancel(response_id)
    *_, last = stream
    assert (cancelled.status, last.response) == ("cancelled", cancelled)
    with pytest.raises(openai.BadRequestError, match="Only a background response"):
        responses.cancel(responses.create(input="Hi", max_output_tokens=1).id)


def test_a_failure_is_part_of_the_response(responses):
    queued = responses.create(model="small", input="a" * 1000, background=True)
    # The SDK's type for a response's error lacks this code.
    failed = eventually(
        lambda: json.loads(responses.with_raw_response.retrieve(queued.id).text)["error"]
    )
    assert failed["code"] == "context_length_exceeded"


def test_no_other_route_journals(scripted):
    assert scripted.chat(max_tokens=1, durable="a").getheader("x-stoker-ignored") == "durable"


def test_a_response_outlives_its_server_and_belongs_to_its_key(faults, serve):
    faults(seconds_per_step=0.005)
    first, letters = serve(toml=KEYS), {"logit_bias": only("abc"), "seed": 1}
    request = {"max_output_tokens": 300, "extra_body": letters}
    with first.sdk(api_key="ann-key") as sdk:
        earlier = sdk.responses.create(input="Hi", max_output_tokens=9, extra_body=letters)
        request |= {"input": "More", "previous_response_id": earlier.id}
        with sdk.responses.create(background=True, stream=True, **request) as stream:
            events = list(islice(stream, 20))
    first.process.kill()
    first.process.wait()
    second, response_id = serve(toml=KEYS), events[0].response.id
    with second.sdk(api_key="bob-key") as sdk, pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(response_id)
    with second.sdk(api_key="ann-key") as sdk:
        events += sdk.responses.retrieve(response_id, stream=True, starting_after=19)
        assert len((response := fold(events)).output_text) == 300
        assert list(sdk.responses.retrieve(response_id, stream=True)) == events
        later = sdk.responses.create(
            input="?", previous_response_id=response_id, max_output_tokens=1
        )
        assert later.usage.input_tokens > response.usage.total_tokens
