"""Opens 200 streams at once, each of which must finish or be refused."""

from collections import Counter
from contextlib import closing
from random import Random

from bench import kit, scenarios, servers

STREAMS = 200


def main() -> None:
    kit.print_heading("The gateway")
    with closing(servers.start(servers.STOKER)) as server:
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
