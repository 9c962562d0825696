"""Compares Stoker with llama-server on a GPU that the model does not fit on.

This process holds GPU memory until only nine tenths of the model's size is free, so that any card
serves as a small one. The servers cannot share what is left, so they run one after the other.
"""

import ctypes
from contextlib import closing
from random import Random

import stoker
from bench import kit, scenarios, servers
from stoker_engine.backend.devices import buffer_type, call_ggml, find_gpus
from stoker_engine.backend.native_log import start_backend

_FREE_SHARE = 0.9
_PROMPT_TOKENS = 6000


def free_bytes() -> int:
    return sum(gpu.free_bytes for gpu in find_gpus())


def occupy_gpus(left_free: int) -> None:
    gpus = find_gpus()
    for gpu in gpus:
        size = ctypes.c_size_t(max(gpu.free_bytes - left_free // len(gpus), 0))
        call_ggml("ggml_backend_buft_alloc_buffer", ctypes.c_void_p, buffer_type(gpu.address), size)


def measure(server: servers.Server) -> tuple[list[float], list[float]]:
    """Return each round's tokens per second, of prefill and of decoding."""
    prefill, decode = [], []
    for index in range(kit.ROUNDS):
        chat = scenarios.long_chat(rng := Random(index), _PROMPT_TOKENS)
        prefill.append(_PROMPT_TOKENS / server.ask(messages=chat, max_tokens=1).time_to_first_token)
        decode.append(server.ask(messages=kit.question(rng), max_tokens=32).rate)
    return prefill, decode


def main() -> None:
    start_backend()
    if not find_gpus():
        return print("bench.offload needs a GPU.")
    kit.print_heading("A model that does not fit")
    occupy_gpus(int(kit.model_path().stat().st_size * _FREE_SHARE))
    before = free_bytes()
    with closing(servers.start(servers.STOKER)) as server:
        ours = measure(server)
        with stoker.connect(server.endpoint) as client:
            print(plan := client.status().models[0].plan)
        planned = sum(use.total_bytes for use in plan.devices[:-1])
        used = before - free_bytes()
        print(f"GPU MiB: {before >> 20} free, {planned >> 20} planned, {used >> 20} used")
    with closing(servers.start(servers.DEFAULT, "-c", plan.context_size)) as server:
        theirs = measure(server)
    for name, own, peer in zip(("Prefill", "Decode"), ours, theirs, strict=True):
        print(f"{name}, tokens/s: Stoker {kit.summary(own)}, llama-server {kit.summary(peer)}")
        kit.check_target(f"{name}, Stoker / llama-server", kit.ratios(own, peer), at_least=0.9)


if __name__ == "__main__":
    main()
