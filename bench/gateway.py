"""Measures the gateway's overhead against the native client, and opens 200 streams at once."""

from collections import Counter
from contextlib import closing
from random import Random

import stoker
from bench import kit, scenarios, servers

TOKENS, STREAMS = 128, 200


def main() -> None:
    kit.print_heading("The gateway")
    with (
        closing(servers.start(servers.STOKER)) as server,
        stoker.connect(server.endpoint) as client,
    ):
        native, over_http = [], []
        # The difference is small, so it needs extra rounds. The first round is a warm-up.
        for round_index in range(-1, 3 * kit.ROUNDS):
            body = {
                "messages": kit.question(Random(round_index)),
                "max_tokens": TOKENS,
                "seed": round_index + 1,
            }
            native.append(kit.timed_chat(client, **body, **servers.SAMPLING).rate)
            over_http.append(server.ask(**body).rate)
        print(f"Native, tokens/s: {kit.summary(native[1:])}. HTTP: {kit.summary(over_http[1:])}")
        kit.check_target("HTTP / native", kit.ratios(over_http[1:], native[1:]), at_least=0.95)

        rng = Random(0)
        timelines = scenarios.ask_concurrently(
            server, [{"messages": kit.question(rng)} for _ in range(STREAMS)], 16
        )
        outcomes = Counter("finished" if each.finished else each.status for each in timelines)
        print(f"{STREAMS} streams at once: {dict(outcomes)}")
        kit.check_target(
            "Finished or refused", [outcomes["finished"] + outcomes[429]], at_least=STREAMS
        )


if __name__ == "__main__":
    main()
