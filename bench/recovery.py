"""The pause that a reader sees when its worker is killed, or frozen, in mid-answer."""

import os
import random
import signal

import stoker
from bench import kit, scenarios


def worst_gap(client: stoker.Client, messages: list[dict[str, str]], fault: int) -> float:
    timeline, pid = kit.Timeline(), client.status().pid
    for _ in client.chat.completions.create(
        messages=messages, max_tokens=60, ignore_eos=True, stream=True
    ):
        timeline.mark()
        if len(timeline.tokens) == 30:
            os.kill(pid, fault)
    if len(timeline.tokens) != 60 or client.status().pid == pid:
        raise RuntimeError("The answer did not carry on in a new worker")
    return timeline.worst_gap


def main() -> None:
    kit.heading("Recovery")
    dice = random.Random(0)
    config = {"log_level": "ERROR", "supervisor": {"immediate_restarts": 1000}}
    with stoker.spawn(config=config) as client:
        client.reload(kit.MODEL)
        gaps = [worst_gap(client, kit.question(dice), signal.SIGKILL) for _ in range(kit.ROUNDS)]
        kit.verdict("Pause after a kill, short prompt, s", gaps, under=2)
        chats = [scenarios.long_chat(dice) for _ in range(kit.ROUNDS)]
        gaps = [worst_gap(client, each, signal.SIGKILL) for each in chats]
        kit.verdict(f"Pause after a kill, {kit.LONG_PROMPT:,}-token chat, s", gaps, under=2)
        frozen = worst_gap(client, kit.question(dice), signal.SIGSTOP)
        kit.verdict("Pause after a freeze (one run), s", [frozen], under=15)


if __name__ == "__main__":
    main()
