"""A plugin that uses each part of the interface."""

import asyncio
import os
import sys

import numpy as np

import stoker.plugins

seen = []


class Alphabet:
    """A logit processor that forces a, b, c and so on, by counting the sampled tokens."""

    def __init__(self):
        self.count = 0

    def process_logits(self, logits):
        return np.where(np.arange(len(logits)) == ord("a") + self.count % 26, 0, -np.inf)

    def process_sampled_token(self, token):
        self.count += 1

    def reset_state(self):
        self.count = 0


class Faulty(Alphabet):
    """A logit processor that raises after the first token."""

    def process_sampled_token(self, token):
        raise KeyError("broken")


def log_and_crash(path):
    with open(path, "a") as file:
        file.write("ran\n")
    os._exit(1)


async def async_echo(message):
    return [message]


async def await_cancelled_task(_):
    (task := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await task


async def call_other_models(request, context):
    """Record an embedding's length and another model's answer, and empty the request's prompt."""
    vectors = await context.embed(model=context.settings["embedder"], input="a")
    answer = await context.chat(model="letters", messages=request["messages"], max_tokens=3)
    seen.append([len(vectors.data[0].embedding), answer.choices[0].message.content])
    return request | {"messages": [{"role": "user", "content": ""}]}


async def failing_engine(request, context):
    return request["missing"]


def register(plugins: stoker.plugins.Registry):
    handlers = {
        "echo": lambda message: message,
        "later": async_echo,
        "die": log_and_crash,
        "exit": sys.exit,
    }
    for name, handler in (handlers | {"seen": lambda _: seen, "odd": lambda _: object()}).items():
        plugins.add_handler(name, handler)
    plugins.add_handler("cancelled", await_cancelled_task)
    plugins.add_handler("empty", lambda _: next(iter(())))
    plugins.add_logit_processor(Alphabet, model="letters")
    plugins.add_logit_processor(Faulty, model="faulty")
    plugins.add_engine("count", call_other_models)
    plugins.add_engine("broken", failing_engine)
