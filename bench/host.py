"""Races the host's work alone, on a model that is little but a 150,000-token vocabulary.

llama.cpp still computes that many logits for each token. So the rate of its decode call alone is
measured too: no server on these kernels can be faster than that.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

from bench import kit, scenarios, servers
from bench.random_model import NO_BODY, write_model
from bench.servers import DEFAULT, NP32, STOKER
from stoker_engine.backend.context import BatchEntry, LlamaContext
from stoker_engine.backend.fitting import ContextShape, Placement
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.host import usable_cores
from stoker_protocol.options import ChatOptions

TOKENS = 128
TARGETS = {1: 2, 32: 3}


def decode_rate(path: Path, streams: int) -> float:
    start_backend()
    with (
        closing(Weights([path], ChatOptions(), Placement())) as weights,
        closing(LlamaContext(weights, ContextShape(8192, streams, 512), usable_cores())) as context,
    ):
        timeline = kit.Timeline()
        for position in range(TOKENS):
            context.decode([BatchEntry(slot, position, [300], 1) for slot in range(streams)])
            timeline.mark()
        return streams * timeline.rate


def main() -> None:
    with ExitStack() as stack:
        kit.MODEL = f"{stack.enter_context(tempfile.TemporaryDirectory())}/no-body.gguf"
        write_model(kit.MODEL, NO_BODY)
        kit.print_heading("The host's work alone")
        own, *peers = (
            stack.enter_context(closing(servers.start(name))) for name in (STOKER, DEFAULT, NP32)
        )
        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        for clients, target in TARGETS.items():
            rounds = []
            # One client's round is short, and so it is noisy.
            for seed in range(kit.ROUNDS * (5 if clients == 1 else 1)):
                ours, *theirs = (
                    scenarios.many_clients(each, Random(f"{clients} {seed}"), clients, TOKENS)
                    for each in (own, *peers)
                )
                limit = process.submit(decode_rate, kit.model_path(), clients).result()
                rounds.append((ours, max(theirs), limit))
            stoker, peer, limits = map(list, zip(*rounds, strict=True))
            for name, rates in ((STOKER, stoker), (DEFAULT, peer), ("decode alone", limits)):
                print(f"{clients} at once, {name}: {kit.summary(rates)} tokens/s")
            print(f"{clients} at once, highest possible: {kit.summary(kit.ratios(limits, peer))}")
            kit.check_target(f"{clients} at once", kit.ratios(stoker, peer), at_least=target)


if __name__ == "__main__":
    main()
