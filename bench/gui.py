"""Measures the delays of a 5 ms timer in each GUI example, during a load, an answer and a crash."""

import os
import random
import signal
import statistics
import sys
import time
import tkinter
from collections.abc import Callable
from itertools import pairwise

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QApplication

import stoker
from bench import kit
from examples import qt_chat, tk_chat

TIMER_MILLISECONDS = 5
TOKENS = int(os.environ.get("BENCH_TOKENS", "400"))
HAS_DISPLAY = sys.platform != "linux" or bool(os.environ.get("DISPLAY"))


class Trial:
    """Kills the worker halfway through an answer, and records when the timer fires."""

    def __init__(self, client: stoker.Client) -> None:
        self.client = client
        self.conversation = client.conversation(ignore_eos=True, max_tokens=TOKENS)
        self.ticks: list[float] = []
        self.tokens = 0
        self.recovered = False

    def tick(self) -> None:
        self.ticks.append(time.perf_counter())

    def watch_job(self, bridge, job, quit_loop: Callable[[], object]) -> None:
        def count(batch: list[stoker.Token]) -> None:
            if self.tokens < TOKENS // 2 <= self.tokens + len(batch):
                bridge.run(lambda: os.kill(self.client.status().pid, signal.SIGKILL))
            self.tokens += len(batch)

        bridge.worker_back.connect(lambda: setattr(self, "recovered", True))
        job.tokens.connect(count)
        for last_signal in (job.finished, job.failed):
            last_signal.connect(lambda _: quit_loop())

    def gaps(self) -> list[float]:
        if self.tokens != TOKENS or not self.recovered:
            raise RuntimeError("The answer did not resume on a new worker")
        return [1000 * (later - earlier) for earlier, later in pairwise(self.ticks)]


def run_qt(trial: Trial, question: str) -> None:
    window, loop = qt_chat.QtChatWindow(trial.client, kit.MODEL), QEventLoop()
    window.conversation = trial.conversation
    window.show()
    window.entry.setText(question)
    window.send()
    trial.watch_job(window.bridge, window.job, loop.quit)
    timer = QTimer(timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(trial.tick)
    timer.start(TIMER_MILLISECONDS)
    loop.exec()
    window.close()


def run_tk(trial: Trial, question: str) -> None:
    def tick() -> None:
        trial.tick()
        timer[:] = [root.after(TIMER_MILLISECONDS, tick)]

    root, timer = tkinter.Tk(), []
    window = tk_chat.TkChatWindow(root, trial.client, kit.MODEL)
    window.conversation = trial.conversation
    window.pack()
    window.entry.insert(0, question)
    window.send()
    trial.watch_job(window.bridge, window.job, root.quit)
    root.after_idle(tick)
    root.mainloop()
    root.after_cancel(*timer)
    root.destroy()


def main() -> None:
    kit.print_heading(f"A window's {TIMER_MILLISECONDS} ms timer")
    QApplication([] if HAS_DISPLAY else ["bench", "-platform", "offscreen"])
    toolkits = {"Qt": run_qt, "Tk": run_tk} if HAS_DISPLAY else {"Qt": run_qt}
    if not HAS_DISPLAY:
        print("With no display, Qt paints offscreen and Tk is skipped. Try xvfb-run.")
    rng, rounds = random.Random(0), {name: [] for name in toolkits}
    for _ in range(kit.ROUNDS):
        for name, run in toolkits.items():
            with stoker.spawn(config={"log_level": "ERROR"}) as client:
                run(trial := Trial(client), kit.question(rng)[0]["content"])
            rounds[name].append(trial.gaps())
    for name, gaps in rounds.items():
        percentiles = [statistics.quantiles(each, n=100)[98] for each in gaps]
        kit.check_target(f"{name}, 99th percentile between ticks, ms", percentiles, under=16)
        print(f"{name}, longest, ms: {kit.summary([*map(max, gaps)])}")


if __name__ == "__main__":
    main()
