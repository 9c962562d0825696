"""Compares Stoker with llama-server, over HTTP, on one GGUF file.

Arguments select scenarios by their function names in `bench.scenarios`.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from random import Random

from bench import kit, scenarios, servers
from bench.chart import draw
from bench.servers import DEFAULT, NP8, NP32, STOKER, TUNED, Server


@dataclass(frozen=True)
class Comparison:
    """A scenario, and the speed-up over other servers that Stoker aims for in it."""

    title: str
    run: Callable[[Server, Random], float]
    target: float
    baselines: tuple[str, ...] = (DEFAULT,)
    """In each round, Stoker is compared with the best of these servers."""
    shown: tuple[str, ...] = ()
    """These are measured too, though the target is not set against them."""

    @property
    def servers(self) -> tuple[str, ...]:
        return (STOKER, *self.baselines, *self.shown)

    def speedups(self, figures: dict[str, list[float]]) -> list[float]:
        rounds = list(zip(*(figures[name] for name in self.baselines), strict=True))
        if self.title.endswith("tokens/s"):
            return kit.ratios(figures[STOKER], [max(each) for each in rounds])
        return kit.ratios([min(each) for each in rounds], figures[STOKER])


_BEST = (DEFAULT, NP8, TUNED)
COMPARISONS = [
    Comparison("One client, tokens/s", scenarios.one_client, 1, _BEST),
    Comparison("Eight clients, tokens/s", scenarios.many_clients, 1.15, (NP8, TUNED)),
    Comparison("32 clients, tokens/s", scenarios.thirty_two_clients, 1.15, (NP32,)),
    Comparison("Four chats of 1,000 tokens, tokens/s", scenarios.deep_chats, 1.15, (DEFAULT, NP8)),
    Comparison("Eight on one new 1,000-token prompt, s", scenarios.shared_prompt, 3),
    Comparison(
        f"Worst pause beside a {kit.LONG_PROMPT:,}-token prompt, s",
        scenarios.worst_pause,
        20,
        shown=(TUNED,),
    ),
    Comparison("First token behind that prompt, s", scenarios.question_behind, 12),
    Comparison(
        "First token after its client hangs up, s", scenarios.after_hang_up, 20, shown=(TUNED,)
    ),
    Comparison("A form of 12 booleans, s", scenarios.form, 3),
    Comparison("Copying a passage, tokens/s", scenarios.copying, 1.5, _BEST),
    Comparison("A repeated answer, tokens/s", scenarios.repeated_output, 2, _BEST),
    Comparison("A long prompt alone, tokens/s", scenarios.prefill, 1, _BEST),
    # This must come after the prefill scenario. After a restart, only a server that had to prefill
    # the prompt again has warm compute buffers, which would give it an advantage there.
    Comparison("Restart to the next turn's first token, s", scenarios.restart, 3),
    Comparison("Start to the first token, s", scenarios.cold_start, 1),
    Comparison("Peak memory for eight short answers, MiB", scenarios.memory, 1),
]


def main(chosen: list[str]) -> None:
    kit.print_heading("Against llama-server")
    cases = [case for case in COMPARISONS if not chosen or case.run.__name__ in chosen]
    names = list(dict.fromkeys(name for case in cases for name in case.servers))
    figures = {case: {name: [] for name in names} for case in cases}
    with ExitStack() as stack:
        running = [stack.enter_context(closing(servers.start(name))) for name in names]
        time.sleep(scenarios.SECONDS_TO_SETTLE)
        for round_index in range(kit.ROUNDS):
            first = round_index % len(running)  # The servers take turns to go first.
            for case in cases:
                for server in running[first:] + running[:first]:
                    if server.name not in case.servers:
                        continue
                    server.ask(messages=kit.question(Random(0)), max_tokens=2)
                    figures[case][server.name].append(
                        case.run(server, Random(f"{round_index}{case.title}"))
                    )
                    time.sleep(scenarios.SECONDS_TO_SETTLE if server.name == STOKER else 0)
    print(f"\n| | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for case, row in figures.items():
        cells = (kit.summary(each) if each else "n/a" for each in row.values())
        print(f"| {case.title} | {' | '.join(cells)} |")
    print(
        f"| Peak in the run, MiB | {' | '.join(str(each.peak_bytes >> 20) for each in running)} |\n"
    )
    for case, row in figures.items():
        kit.check_target(f"{case.title}, speed-up", case.speedups(row), at_least=case.target)
    if not chosen:
        draw({case.title: case.speedups(row) for case, row in figures.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
