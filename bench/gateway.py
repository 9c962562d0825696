"""What the gateway costs against the native client, and 200 streams opened at once."""

from collections import Counter
from contextlib import closing
from random import Random

import stoker
from bench import kit, scenarios, servers

TOKENS, CROWD = 128, 200


def main() -> None:
    kit.heading("The gateway")
    with (
        closing(servers.start(servers.STOKER)) as server,
        stoker.connect(server.endpoint) as client,
    ):
        native, over_http = [], []
        # The difference is small, so this takes more rounds than the others.
        for turn in range(-1, 3 * kit.ROUNDS):
            body = {"messages": kit.question(Random(turn)), "max_tokens": TOKENS, "seed": turn + 1}
            native.append(kit.timed_chat(client, **body, **servers.SAMPLING).rate)
            over_http.append(server.ask(**body).rate)
        print(f"Native, tokens/s: {kit.spread(native[1:])}. HTTP: {kit.spread(over_http[1:])}")
        kit.verdict("HTTP / native", kit.ratios(over_http[1:], native[1:]), at_least=0.95)

        dice = Random(0)
        crowd = scenarios.together(
            server, [{"messages": kit.question(dice)} for _ in range(CROWD)], 16
        )
        outcomes = Counter("finished" if each.finished else each.status for each in crowd)
        print(f"{CROWD} streams at once: {dict(outcomes)}")
        kit.verdict("Finished or refused", [outcomes["finished"] + outcomes[429]], at_least=CROWD)


if __name__ == "__main__":
    main()
