"""Measures 1, 8 and 64 clients, Python's share of a step, and a very long prompt, once each."""

import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

import stoker
from bench import kit, scenarios, servers
from bench.servers import DEFAULT, STOKER

CLIENTS, TOKENS, CONTEXT = (1, 8, 64), 48, 16384


def concurrent_clients() -> None:
    with (
        closing(servers.start(STOKER)) as ours,
        closing(servers.start(DEFAULT, "-np", 64, "-c", CONTEXT)) as theirs,
        stoker.connect(ours.endpoint) as client,
    ):
        for server in (ours, theirs):
            scenarios.one_client(server, Random(0))
        for count in CLIENTS:
            before = client.status().counters
            rates = [
                scenarios.many_clients(s, Random(count), count, TOKENS) for s in (ours, theirs)
            ]
            after = client.status().counters
            in_llama_cpp = after.model_seconds - before.model_seconds
            python = 1 - in_llama_cpp / (after.step_seconds - before.step_seconds)
            print(
                f"{count} clients, tokens/s: Stoker {rates[0]:.0f}, llama-server -np 64"
                f" {rates[1]:.0f}. Python's share of a step: {python:.1%}"
            )


def very_long_prompt(folder: Path) -> None:
    model = kit.model_path().as_posix()
    entry = f'model_id = "{model}"\nmodel = "{model}"\noverrides.context_window_size = {CONTEXT}'
    (config := folder / "stoker.toml").write_text(f"[[models]]\n{entry}")
    # llama-server caps a slot at the model's trained context, so that value is overridden.
    long_context = ["-c", CONTEXT, "--override-kv", f"llama.context_length=int:{CONTEXT}"]
    for name, flags in ((STOKER, ["--config", config]), (DEFAULT, long_context)):
        with closing(servers.start(name, *flags)) as server:
            chat = scenarios.long_chat(rng := Random(0), 15_000)
            cold, restarted = scenarios.restart_after(server, rng, chat)
        print(f"{name}, 15,000 tokens, s: first token {cold:.3g}, after a restart {restarted:.3g}")


def main() -> None:
    concurrent_clients()
    with tempfile.TemporaryDirectory() as folder:
        very_long_prompt(Path(folder))


if __name__ == "__main__":
    main()
