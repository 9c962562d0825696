"""Compares one client's speed with and without a draft model, in Stoker and in llama-server.

BENCH_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M python -m bench.draft_model

The arguments choose among the scenarios `greedy` and `sampled`. The default is both.
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

from bench import kit, servers
from bench.servers import DEFAULT, STOKER, Server
from stoker.config.paths import find_home
from stoker_engine.store.store import Store

DRAFT_MODEL = os.environ.get("BENCH_DRAFT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOKENS = int(os.environ.get("BENCH_TOKENS", "128"))
SCENARIOS = {"greedy": {"temperature": 0}, "sampled": {}}


def start_servers(stack: ExitStack) -> dict[tuple[str, bool], Server]:
    """Start each server without the draft model, and with it."""
    draft = Store(find_home(), offline=False).fetch(DRAFT_MODEL, lambda *_: None).paths[0]
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "stoker.toml"
    model = json.dumps(str(kit.model_path()))
    entry = f"model_id = {model}\nmodel = {model}\noverrides.draft_model = {json.dumps(str(draft))}"
    config.write_text(f"[[models]]\n{entry}\n")
    flags = {
        (STOKER, False): [],
        (STOKER, True): ["--config", config],
        (DEFAULT, False): [],
        (DEFAULT, True): ["--spec-type", "draft-simple", "--model-draft", draft],
    }
    return {key: stack.enter_context(closing(servers.start(key[0], *flags[key]))) for key in flags}


def rate(server: Server, seed: int, sampling: dict[str, int]) -> float:
    """The time includes the prompt, which a draft model must read too."""
    question = kit.question(Random(seed))
    timeline = server.ask(messages=question, max_tokens=TOKENS, seed=seed, **sampling)
    return TOKENS / (timeline.tokens[-1] - timeline.began)


def main() -> None:
    kit.print_heading(f"One client, with {DRAFT_MODEL} as the draft model")
    with ExitStack() as stack:
        running = start_servers(stack)
        for scenario in sys.argv[1:] or SCENARIOS:
            rates: dict[tuple[str, bool], list[float]] = {key: [] for key in running}
            for index in range(kit.ROUNDS):
                seed = Random(f"{scenario} {index}").getrandbits(30)
                for key in reversed(running) if index % 2 else running:
                    rates[key].append(rate(running[key], seed, SCENARIOS[scenario]))
            for (name, drafts), values in rates.items():
                print(
                    f"{scenario}, {name}{' with drafts' * drafts}: {kit.summary(values)} tokens/s"
                )
            own, peer = (kit.ratios(rates[n, True], rates[n, False]) for n in (STOKER, DEFAULT))
            print(f"{scenario}, {DEFAULT}'s gain: {kit.summary(peer)}")
            kit.check_target(f"{scenario}, Stoker's gain", own, at_least=0.98)
            kit.check_target(f"{scenario}, ratio of the gains", kit.ratios(own, peer), at_least=1)


if __name__ == "__main__":
    main()
