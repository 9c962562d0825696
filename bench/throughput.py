"""Compares one client with a bare llama.cpp decode loop, and eight clients with one."""

import ctypes
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import stoker
from bench import kit
from stoker_engine.backend.native_log import start_backend
from stoker_engine.runtime.host import usable_cores

TOKENS = 128
PROMPT_TOKENS = 40


@cache
def _bare_context(path: str) -> tuple[object, int]:
    import llama_cpp as native

    start_backend()
    model = native.llama_model_load_from_file(path.encode(), native.llama_model_default_params())
    params = native.llama_context_default_params()
    params.n_threads = params.n_threads_batch = usable_cores()
    size = native.llama_vocab_n_tokens(native.llama_model_get_vocab(model))
    return native.llama_init_from_model(model, params), size


def bare_rate(path: str) -> float:
    """Return the tokens/s of greedy decoding with llama.cpp's defaults and no Stoker code."""
    import llama_cpp as native
    import numpy as np

    context, size = _bare_context(path)
    native.llama_memory_clear(native.llama_get_memory(context), True)
    tokens, timeline = list(range(100, 100 + PROMPT_TOKENS)), kit.Timeline()
    for _ in range(TOKENS):
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if native.llama_decode(context, native.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        logits = np.ctypeslib.as_array(native.llama_get_logits_ith(context, -1), (size,))
        tokens = [int(logits.argmax())]
        timeline.mark()
    return timeline.rate


def ask(client: stoker.Client, seed: int, temperature: float | None = None) -> kit.Timeline:
    body = {"messages": kit.question(random.Random(seed)), "temperature": temperature}
    return kit.timed_chat(client, model=kit.MODEL, max_tokens=TOKENS, **body)


def main() -> None:
    kit.print_heading("Throughput")
    path = str(kit.model_path())
    bare, greedy, one, alone, eight = [], [], [], [], []
    with ExitStack() as stack:
        # Speculative decoding is off, because it would distort both comparisons.
        client = stack.enter_context(stoker.spawn(config={"speculation": False}))
        clients = [stack.enter_context(stoker.connect(client.endpoint)) for _ in range(8)]
        threads = stack.enter_context(ThreadPoolExecutor(8))
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        ask(client, -1)
        process.submit(bare_rate, path).result()
        for round_index in range(kit.ROUNDS):
            bare.append(process.submit(bare_rate, path).result())
            greedy.append(ask(client, round_index, temperature=0).rate)
            one.append((timeline := ask(client, round_index * 9)).rate)
            alone.append(kit.total_rate([timeline]))
            seeds = range(round_index * 9 + 1, round_index * 9 + 9)
            eight.append(kit.total_rate(list(threads.map(ask, clients, seeds))))
    for name, rates in (("Bare loop", bare), ("One client", one), ("Eight clients", eight)):
        print(f"{name}, tokens/s: {kit.summary(rates)}")
    kit.check_target("One, greedy like the loop / bare", kit.ratios(greedy, bare), at_least=0.9)
    kit.check_target("One, sampling / bare", kit.ratios(one, bare), at_least=0.9)
    kit.check_target("Eight / one", kit.ratios(eight, alone), at_least=1.6)


if __name__ == "__main__":
    main()
