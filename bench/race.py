"""Stoker against its peers over HTTP, on one GGUF file. Arguments pick scenarios by name."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from random import Random

from bench import kit, scenarios, servers
from bench.chart import draw
from bench.servers import BINDING, DEFAULT, NP8, STOKER, TUNED, Server


@dataclass(frozen=True)
class Heat:
    title: str
    run: Callable[[Server, Random], float]
    target: float
    against: tuple[str, ...] = (DEFAULT,)
    """In each round, the best of these sets the bar."""

    def advantages(self, figures: dict[str, list[float]]) -> list[float]:
        rounds = list(zip(*(figures[name] for name in self.against), strict=True))
        if self.title.endswith("tokens/s"):
            return kit.ratios(figures[STOKER], [max(each) for each in rounds])
        return kit.ratios([min(each) for each in rounds], figures[STOKER])


HEATS = [
    Heat("One client, tokens/s", scenarios.one_client, 0.95, (DEFAULT, NP8, TUNED)),
    Heat("Eight clients, tokens/s", scenarios.many_clients, 1.1, (NP8,)),
    Heat("Eight on one new 1,000-token prompt, s", scenarios.shared_prompt, 3),
    Heat(f"Worst pause beside a {kit.LONG_PROMPT:,}-token prompt, s", scenarios.worst_pause, 20),
    Heat("First token behind that prompt, s", scenarios.question_behind, 12),
    Heat("First token after its client hangs up, s", scenarios.after_hang_up, 20),
    Heat("A form of 12 booleans, s", scenarios.form, 3),
    Heat("Copying a passage, tokens/s", scenarios.copying, 1.5),
    Heat("A long prompt alone, tokens/s", scenarios.prefill, 0.9),
    # After this, only a server that read the prompt again would have touched its large buffers.
    Heat("Restart to the next turn's first token, s", scenarios.restart, 3),
]
# It serves one request at a time, and has no `json_schema` format.
_BEYOND_THE_BINDING = (scenarios.worst_pause, scenarios.form)
_SECONDS_TO_SETTLE = 2.5  # Each scenario meets a server that has been idle, as at its start.


def main(chosen: list[str]) -> None:
    kit.heading("The race")
    heats = [heat for heat in HEATS if not chosen or heat.run.__name__ in chosen]
    needed = [STOKER, *sorted({name for heat in heats for name in heat.against})]
    names = needed if chosen else [STOKER, DEFAULT, NP8, TUNED, BINDING]
    figures = {heat: {name: [] for name in names} for heat in heats}
    with ExitStack() as stack:
        field = [stack.enter_context(closing(servers.start(name))) for name in names]
        for turn in range(kit.ROUNDS):
            for heat in heats:
                for server in field[turn % len(field) :] + field[: turn % len(field)]:
                    if server.name == BINDING and heat.run in _BEYOND_THE_BINDING:
                        continue
                    server.ask(messages=kit.question(Random(0)), max_tokens=2)
                    time.sleep(_SECONDS_TO_SETTLE if server.name == STOKER else 0)
                    figures[heat][server.name].append(
                        heat.run(server, Random(f"{turn}{heat.title}"))
                    )
    print(f"\n| | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for heat, row in figures.items():
        cells = (kit.spread(each) if each else "n/a" for each in row.values())
        print(f"| {heat.title} | {' | '.join(cells)} |")
    print(f"| Peak memory, MiB | {' | '.join(str(each.peak_bytes >> 20) for each in field)} |\n")
    for heat, row in figures.items():
        kit.verdict(f"{heat.title}, advantage", heat.advantages(row), at_least=heat.target)
    if not chosen:
        draw({heat.title: row for heat, row in figures.items()})


if __name__ == "__main__":
    main(sys.argv[1:])
