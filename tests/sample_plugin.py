"""A plugin that uses each part of the interface."""

import asyncio
import os
import sys

import numpy as np

import stoker.plugins

seen = []


class Alphabet:
    """Writes a, b, c and so on, from its own count of the tokens."""

    def __init__(self):
        self.count = 0

    def process_logits(self, logits):
        return np.where(np.arange(len(logits)) == ord("a") + self.count % 26, 0, -np.inf)

    def process_sampled_token(self, token):
        self.count += 1

    def reset_state(self):
        self.count = 0


class Faulty(Alphabet):
    def process_sampled_token(self, token):
        raise KeyError("broken")


def die(path):
    with open(path, "a") as file:
        file.write("ran\n")
    os._exit(1)


async def later(message):
    return [message]


async def cancelled(_):
    (task := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await task


async def count_words(request, context):
    """Has the model answer, instead, how long an embedding is and what another model said."""
    vectors = await context.embed(model=context.settings["embedder"], input="a")
    said = await context.chat(model="letters", messages=request["messages"], max_tokens=3)
    seen.append([len(vectors.data[0].embedding), said.choices[0].message.content])
    return request | {"messages": [{"role": "user", "content": ""}]}


async def broken(request, context):
    return request["missing"]


def register(plugins: stoker.plugins.Registry):
    handlers = {"echo": lambda message: message, "later": later, "die": die, "exit": sys.exit}
    for name, handler in (handlers | {"seen": lambda _: seen, "odd": lambda _: object()}).items():
        plugins.add_handler(name, handler)
    plugins.add_handler("cancelled", cancelled)
    plugins.add_handler("empty", lambda _: next(iter(())))
    plugins.add_logit_processor(Alphabet, model="letters")
    plugins.add_logit_processor(Faulty, model="faulty")
    plugins.add_engine("count", count_words)
    plugins.add_engine("broken", broken)
