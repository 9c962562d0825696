"""What the benchmarks share: the model, prompts, timing a stream, and printing the figures."""

import os
import platform
import random
import statistics
import time
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import stoker
from stoker.config.paths import find_home
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.host import usable_cores
from stoker_engine.store.store import Store
from stoker_protocol.options import ChatOptions

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
# Scenarios act while a long prompt is being read, so it must take over a second on this device.
LONG_PROMPT = int(os.environ.get("BENCH_LONG_PROMPT", "1500"))

_TOPICS = "rivers glass bread chess comets bees maps sleep bridges salt clocks wool".split()  # noqa: SIM905
_FORMS = ["Write a story about {} and {}.", "Explain what {} and {} share.", "Compare {} with {}."]


@cache
def model_path() -> Path:
    return Store(find_home(), offline=False).fetch(MODEL, lambda *_: None).paths[0]


@cache
def vocabulary() -> Vocabulary:
    start_backend()
    return Weights([model_path()], ChatOptions(gpu_layers=0), lambda _: True).vocabulary


def passage(dice: random.Random, tokens: int) -> str:
    """This many tokens of real prose, from a random place in Python's language reference."""
    words = " ".join(topics.values()).split()
    start = dice.randrange(len(words) - 2 * tokens)
    # The number keeps a passage out of any cache, should two begin at the same place.
    text = " ".join([f"{dice.randrange(10**4)}.", *words[start : start + 2 * tokens]])
    pieces = map(vocabulary().piece, vocabulary().encode(text, parse_special=False)[:tokens])
    return b"".join(pieces).decode(errors="ignore")


def question(dice: random.Random) -> list[dict[str, str]]:
    """The number in front keeps it out of any cache."""
    text = dice.choice(_FORMS).format(*dice.sample(_TOPICS, 2))
    return [{"role": "user", "content": f"{dice.randrange(100, 1000)}. {text}"}]


@dataclass
class Timeline:
    """When a request was sent, and when each of its tokens came."""

    began: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)
    text: str = ""
    finished: bool = False
    status: int = 200

    def mark(self, text: str = "") -> None:
        self.text += text
        self.tokens.append(time.perf_counter())

    @property
    def first_token(self) -> float:
        return self.tokens[0] - self.began

    @property
    def rate(self) -> float:
        """Tokens a second, from the first on."""
        return (len(self.tokens) - 1) / (self.tokens[-1] - self.tokens[0])

    @property
    def worst_gap(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.tokens))


def timed_chat(client: stoker.Client, **keywords: object) -> Timeline:
    timeline = Timeline()
    for _ in client.chat.completions.create(stream=True, ignore_eos=True, **keywords):
        timeline.mark()
    return timeline


def total_rate(timelines: list[Timeline]) -> float:
    """Tokens a second over all, from the first request to the last token."""
    seconds = max(each.tokens[-1] for each in timelines) - min(each.began for each in timelines)
    return sum(len(each.tokens) for each in timelines) / seconds


def ratios(these: list[float], those: list[float]) -> list[float]:
    """Round by round, so that the machine's drift cancels."""
    return [this / that for this, that in zip(these, those, strict=True)]


def spread(values: list[float]) -> str:
    middle, low, high = (float(f"{pick(values):.3g}") for pick in (statistics.median, min, max))
    return f"{middle:g} ({low:g} to {high:g})"


def heading(title: str) -> None:
    print(f"\n{title}: {MODEL}, {usable_cores()} cores, {platform.machine()}")
    print(f"Medians of {ROUNDS} interleaved rounds, with the range.")


def verdict(name: str, values: list[float], *, at_least: float = 0, under: float = 1e99) -> None:
    met = at_least <= statistics.median(values) < under
    target = f"at least {at_least:g}" if at_least else f"under {under:g}"
    print(f"{name}: {spread(values)}; target {target}: {'met' if met else 'MISSED'}")
