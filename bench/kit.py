"""Shared by the benchmarks: the model, prompts, stream timing and the printing of results."""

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
from stoker_engine.backend.fitting import Placement
from stoker_engine.backend.native_log import start_backend
from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.backend.weights import Weights
from stoker_engine.runtime.host import usable_cores
from stoker_engine.store.store import Store
from stoker_protocol.options import ChatOptions

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
# Some scenarios act during a long prompt's prefill, so that must take over a second on the device.
LONG_PROMPT = int(os.environ.get("BENCH_LONG_PROMPT", "1500"))

_TOPICS = "rivers glass bread chess comets bees maps sleep bridges salt clocks wool".split()  # noqa: SIM905
_TEMPLATES = [
    "Write a story about {} and {}.",
    "Explain what {} and {} share.",
    "Compare {} with {}.",
]


@cache
def model_path() -> Path:
    return Store(find_home(), offline=False).fetch(MODEL, lambda *_: None).paths[0]


@cache
def vocabulary() -> Vocabulary:
    start_backend()
    return Weights([model_path()], ChatOptions(), Placement(), no_alloc=True).vocabulary


def passage(rng: random.Random, tokens: int) -> str:
    """Return `tokens` tokens of real prose, from a random place in Python's language reference."""
    words = " ".join(topics.values()).split()
    start = rng.randrange(len(words) - 2 * tokens)
    # The leading number makes the prefix cache miss, even if two passages start at the same word.
    text = " ".join([f"{rng.randrange(10**4)}.", *words[start : start + 2 * tokens]])
    pieces = map(vocabulary().piece, vocabulary().encode(text, parse_special=False)[:tokens])
    return b"".join(pieces).decode(errors="ignore")


def question(rng: random.Random) -> list[dict[str, str]]:
    """Return a short chat. Its leading random number makes the prefix cache miss."""
    text = rng.choice(_TEMPLATES).format(*rng.sample(_TOPICS, 2))
    return [{"role": "user", "content": f"{rng.randrange(100, 1000)}. {text}"}]


@dataclass
class Timeline:
    """The times at which a request was sent and each of its tokens arrived."""

    began: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)
    text: str = ""
    finished: bool = False
    status: int = 200

    def mark(self, text: str = "") -> None:
        self.text += text
        self.tokens.append(time.perf_counter())

    @property
    def time_to_first_token(self) -> float:
        return self.tokens[0] - self.began

    @property
    def rate(self) -> float:
        """Tokens per second, not counting the time to the first token."""
        return (len(self.tokens) - 1) / (self.tokens[-1] - self.tokens[0])

    @property
    def longest_gap(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.tokens))


def timed_chat(client: stoker.Client, **keywords: object) -> Timeline:
    timeline = Timeline()
    for _ in client.chat.completions.create(stream=True, ignore_eos=True, **keywords):
        timeline.mark()
    return timeline


def total_rate(timelines: list[Timeline]) -> float:
    """The combined tokens per second, from the first request to the last token."""
    seconds = max(each.tokens[-1] for each in timelines) - min(each.began for each in timelines)
    return sum(len(each.tokens) for each in timelines) / seconds


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    """Divide round by round, so that drift in the machine's speed cancels out."""
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def summary(values: list[float]) -> str:
    """Format the median and the range."""
    middle, low, high = (float(f"{pick(values):.3g}") for pick in (statistics.median, min, max))
    return f"{middle:g} ({low:g} to {high:g})"


def print_heading(title: str) -> None:
    print(f"\n{title}: {MODEL}, {usable_cores()} cores, {platform.machine()}")
    print(f"Medians of {ROUNDS} interleaved rounds, with the range.")


def check_target(
    name: str, values: list[float], *, at_least: float = 0, under: float = 1e99
) -> None:
    met = at_least <= statistics.median(values) < under
    target = f"at least {at_least:g}" if at_least else f"under {under:g}"
    print(f"{name}: {summary(values)}; target {target}: {'met' if met else 'MISSED'}")
