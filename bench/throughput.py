"""Shows where time goes, by timing the same greedy work in each layer from llama.cpp up to HTTP.

llama-bench has llama.cpp's default build. The bare loop drives the binding's build with no Stoker
code. The worker is reached through the native client, and the gateway over HTTP.
"""

import ctypes
import json
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from itertools import pairwise
from pathlib import Path
from random import Random

import stoker
from bench import kit, servers
from bench.llama_server import find_program
from stoker_engine.backend.native_log import start_backend
from stoker_engine.runtime.host import usable_cores

PROMPT_TOKENS, TOKENS = 512, 64

Rates = tuple[float, float]
"""The tokens/s of a prompt's prefill, and of the decoding that follows it."""


def llama_bench(_: str) -> Rates:
    command = [find_program("llama-bench"), "-m", kit.model_path(), "-t", usable_cores(), "-r", 1]
    runs = (["-p", PROMPT_TOKENS, "-n", 0], ["-p", 0, "-n", TOKENS, "-d", PROMPT_TOKENS])
    outputs = (
        subprocess.run([*map(str, command + each), "-o", "json"], capture_output=True, check=True)
        for each in runs
    )
    prefill, decode = (json.loads(each.stdout)[0]["avg_ts"] for each in outputs)
    return prefill, decode


@cache
def _bare_context(path: str) -> tuple[object, int]:
    import llama_cpp as native

    start_backend()
    model = native.llama_model_load_from_file(path.encode(), native.llama_model_default_params())
    params = native.llama_context_default_params()
    params.n_ctx = PROMPT_TOKENS + TOKENS
    params.n_threads = params.n_threads_batch = usable_cores()
    size = native.llama_vocab_n_tokens(native.llama_model_get_vocab(model))
    return native.llama_init_from_model(model, params), size


def bare_loop(path: str) -> Rates:
    import llama_cpp as native
    import numpy as np

    context, size = _bare_context(path)
    native.llama_memory_clear(native.llama_get_memory(context), False)
    tokens, timeline = list(range(100, 100 + PROMPT_TOKENS)), kit.Timeline()
    for _ in range(TOKENS):
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if native.llama_decode(context, native.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp could not decode")
        logits = np.ctypeslib.as_array(native.llama_get_logits_ith(context, -1), (size,))
        tokens = [int(logits.argmax())]
        timeline.mark()
    return _rates(timeline)


def worker(client: stoker.Client, prompt: str) -> Rates:
    timeline, body = kit.Timeline(), {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    for _ in client.completions.create(prompt=prompt, stream=True, **body):
        timeline.mark()
    return _rates(timeline)


def gateway(server: servers.Server, prompt: str) -> Rates:
    return _rates(server.ask(prompt=prompt, max_tokens=TOKENS, temperature=0))


def _rates(timeline: kit.Timeline) -> Rates:
    return PROMPT_TOKENS / timeline.time_to_first_token, timeline.rate


def main() -> None:
    kit.print_heading("From llama.cpp to HTTP")
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "stoker.toml"
        config.write_text("speculation = false")  # Drafts would flatter the last two layers.
        server = stack.enter_context(closing(servers.start(servers.STOKER, "--config", config)))
        client = stack.enter_context(stoker.connect(server.endpoint))
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        layers: dict[str, Callable[[str], Rates]] = {
            "llama-bench": llama_bench,
            "Bare loop": lambda _: process.submit(bare_loop, str(kit.model_path())).result(),
            "Worker": lambda prompt: worker(client, prompt),
            "Gateway": lambda prompt: gateway(server, prompt),
        }
        rng = Random(0)
        rounds = [
            [measure(kit.passage(rng, PROMPT_TOKENS)) for measure in layers.values()]
            for _ in range(1 + kit.ROUNDS)
        ][1:]  # The first round is a warm-up.
    for index, phase in enumerate(("Prefill", "Decode")):
        rates = {name: [each[at][index] for each in rounds] for at, name in enumerate(layers)}
        for name, values in rates.items():
            print(f"{phase}, {name}: {kit.summary(values)} tokens/s")
        for (lower, below), (upper, above) in pairwise(rates.items()):
            kit.check_target(f"{phase}, {upper} / {lower}", kit.ratios(above, below), at_least=0.9)


if __name__ == "__main__":
    main()
