"""The model calls a Python function, and answers from its result."""

import sys
from typing import Literal

import stoker

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


def temperature(city: Literal["Oslo", "Lima"]) -> str:
    """Get the temperature in a city."""
    print(f"Looking up {city}")
    return {"Oslo": "4 degrees", "Lima": "22 degrees"}[city]


with stoker.spawn() as client:
    client.reload(MODEL, temperature=0, max_tokens=200)
    question = [{"role": "user", "content": "What is the temperature in Lima?"}]
    # A model this small must be forced to call the tool. A larger one decides for itself.
    outcome = client.act(question, [temperature], tool_choice="required", parallel_tool_calls=False)
    print(outcome.content)
