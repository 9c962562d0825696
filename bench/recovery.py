"""Measures the pause in a stream when its worker is killed or frozen in mid-answer."""

import os
import random
import signal

import stoker
from bench import kit, scenarios


def longest_gap(client: stoker.Client, messages: list[dict[str, str]], fault: int) -> float:
    timeline, pid = kit.Timeline(), client.status().pid
    for _ in client.chat.completions.create(
        messages=messages, max_tokens=60, ignore_eos=True, stream=True
    ):
        timeline.mark()
        if len(timeline.tokens) == 30:
            os.kill(pid, fault)
    if len(timeline.tokens) != 60 or client.status().pid == pid:
        raise RuntimeError("The answer did not resume on a new worker")
    return timeline.longest_gap


def main() -> None:
    kit.print_heading("Recovery")
    rng = random.Random(0)
    config = {"log_level": "ERROR", "supervisor": {"immediate_restarts": 1000}}
    with stoker.spawn(config=config) as client:
        client.reload(kit.MODEL)
        gaps = [longest_gap(client, kit.question(rng), signal.SIGKILL) for _ in range(kit.ROUNDS)]
        kit.check_target("Pause after a kill, short prompt, s", gaps, under=2)
        chats = [scenarios.long_chat(rng) for _ in range(kit.ROUNDS)]
        gaps = [longest_gap(client, each, signal.SIGKILL) for each in chats]
        kit.check_target(f"Pause after a kill, {kit.LONG_PROMPT:,}-token chat, s", gaps, under=2)
        frozen = longest_gap(client, kit.question(rng), signal.SIGSTOP)
        kit.check_target("Pause after a freeze (one run), s", [frozen], under=15)


if __name__ == "__main__":
    main()
