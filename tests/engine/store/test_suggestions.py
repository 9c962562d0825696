"""The advice for a model or an option that is named as people type it."""

import pytest

import stoker
from stoker.cli.options import parse_assignment
from stoker_engine.store.suggestions import unknown_name_error
from tests.kit import HELLO

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct:Q8_0" for size in ("135M", "1.7B"))
LLAMA, FOLDER = "unsloth/Llama-3.2-3B-Instruct-GGUF:Q4_K_M", "/home/llama/models/my_tune"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", [SMALL, LARGE]),
        ("smollm2:latest", [SMALL, LARGE]),
        ("smollm2:1.7b", [LARGE]),
        ("SmolLM2-135M-Instruct:q8_0", [SMALL]),
        ("SmolM2-135M-Instruct", [SMALL]),
        ("llama3.2", [LLAMA]),
        ("my-tune", [FOLDER]),
        ("llama3.2:1b", []),
        ("::", []),
    ],
)
def test_a_partial_name_suggests_the_stored_models(name, expected):
    error = unknown_name_error(name, [SMALL, LARGE, LLAMA, FOLDER])
    assert error.details["suggestions"] == expected
    assert all(each in error.message for each in expected or ["such as `bartowski/"])
    assert ("Ollama" in error.message) == (name == "llama3.2:1b")


@pytest.mark.parametrize("option", ["num_ctx", "context_length"])
def test_another_programs_option_points_to_stokers(client, models, option):
    advice = "Did you mean `context_window_size`"
    with pytest.raises(stoker.InvalidRequestError, match=advice):
        client.reload(models["dense"], **{option: 512})
    with pytest.raises(stoker.InvalidRequestError, match=r"`context_window_size` .* `reload`"):
        client.chat.completions.create(messages=HELLO, **{option: 512})
    with pytest.raises(stoker.ConfigError, match=advice):
        parse_assignment(f"{option}=512")
    entry = {"model_id": "a", "model": "a.gguf"}
    for config in (entry | {"overrides": {option: 512}}, entry | {option: 512}):
        with pytest.raises(stoker.ConfigError, match=advice):
            stoker.spawn(config={"models": [config]})
