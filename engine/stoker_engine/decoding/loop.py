"""Takes generations through steps. Other threads only post commands to it."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from stoker_engine.baton import Baton
from stoker_engine.decoding.archivist import Archivist
from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.step import Step
from stoker_engine.logs import log
from stoker_engine.model import Loaded, Model
from stoker_engine.output.generation import Generation
from stoker_engine.output.sampler import Floats
from stoker_engine.scheduling.sequence import Sequence, Slice
from stoker_protocol.completions import Chunk
from stoker_protocol.errors import InternalError, StokerError
from stoker_protocol.results import Counters, QueueStatus, Stage

Command = Callable[[], object]

# After a step gives way, none does for this many times the work lost, so nothing is starved.
_RESPITE = 3
_MOST_EVENTS_HELD = 32


class Listener(Protocol):
    """Hears what becomes of a generation. It is called on the event loop."""

    @property
    def gathering(self) -> bool:
        """Whether it will call `deliver` for its next chunks, and so need not be woken."""

    def on_chunks(self, chunks: list[Chunk]) -> None: ...
    def on_progress(self, stage: Stage, completed: int, total: int) -> None: ...
    def on_error(self, error: StokerError) -> None: ...


@dataclass(eq=False, slots=True)
class _Job:
    generation: Generation
    listener: Listener
    credit: float
    """How many more chunks its reader has room for."""
    recalling: int = 0
    """How many of its prefixes are being read from disk."""
    scheduled: bool = False
    reported: bool = False
    in_prompt: bool = True


class DecodeLoop:
    def __init__(self, post: Callable[[Command], object], disk: DiskCache | None) -> None:
        self._post = post
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._archivist = disk and Archivist(disk, self._commands.put)
        self._respite_until = 0.0
        self._jobs: dict[Listener, _Job] = {}
        self._owners: dict[Sequence, _Job] = {}
        self._models: list[Model] = []
        self._alone: object | None = None
        self._events: deque[Command] = deque()
        self._urgent = False
        self._thread = threading.Thread(target=self._run, name="decode", daemon=True)
        self.baton = Baton(self._end_long_step)
        self.counters = Counters()
        self.step: Step | None = None
        self._thread.start()

    # Any thread may call these.

    def submit(self, generation: Generation, listener: Listener, credit: float) -> None:
        self._commands.put(partial(self._start, _Job(generation, listener, credit)))
        if step := self.step:
            step.give_way_to(generation.rank)

    def grant(self, listener: Listener, credit: int) -> None:
        self._commands.put(partial(self._grant, listener, credit))
        if (step := self.step) and (job := self._jobs.get(listener)) and job.credit <= 0:
            step.give_way_to(job.generation.rank)

    def abort(self, listener: Listener) -> None:
        step, job = self.step, self._jobs.get(listener)
        self._commands.put(partial(self._abort, listener))
        if step and job:
            step.give_up_on(job.generation.choices)

    def isolate(self, listener: object | None) -> None:
        """Pause every generation but this listener's. None lets them all run again."""
        self._commands.put(partial(self._isolate, listener))

    def retire(self, model: Loaded, then: Command) -> None:
        """Free a model, and then call `then` on the event loop."""
        self._commands.put(partial(self._retire, model, then))

    def _end_long_step(self) -> None:
        if (step := self.step) and step.is_long:
            step.give_way_to(0)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def queue_status(self) -> QueueStatus:
        schedulers = [model.scheduler for model in list(self._models)]
        running = sum(len(each.running) for each in schedulers)
        waiting = sum(len(each.waiting) for each in schedulers)
        return QueueStatus(running, waiting, max(len(self._owners) - running - waiting, 0))

    # These run on the event loop.

    def deliver(self) -> None:
        while self._events:
            self._events.popleft()()

    def repeat_progress(self) -> None:
        """A long step must not run a caller's timeout out."""
        for part in step.slices if (step := self.step) and step.is_long else ():
            if job := self._owners.get(sequence := part.sequence):
                job.listener.on_progress("prefill", sequence.computed, len(sequence.tokens))

    # The rest runs on the decode thread.

    def _run(self) -> None:
        while True:
            self._commands.get()()
            if self._next_model():
                with self.baton:
                    while model := self._next_model():
                        self._step(model)
                        self._models.remove(model)  # Models take turns.
                        self._models.append(model)
                        self._emit()
                        self.baton.offer()
            self.step = None
            self._emit()

    def _next_model(self) -> Model | None:
        while not self._commands.empty():
            self._commands.get()()
        return next((each for each in self._models if each.scheduler.busy), None)

    def _emit(self) -> None:
        """Waking the event loop takes a core from the model, so it is done only for news."""
        if self._urgent or len(self._events) >= _MOST_EVENTS_HELD:
            self._urgent = False
            self._post(self.deliver)

    def _step(self, model: Model) -> None:
        scheduler, counters, began = model.scheduler, self.counters, time.monotonic()
        preemptions = scheduler.preemptions
        model.share_cores(rested=self.step is None)
        busy = (each.scheduler.busy for each in self._models if each is not model)
        self.step = step = Step(
            model,
            others_wait=self.baton.wanted or any(busy),
            may_give_way=began >= self._respite_until,
        )
        counters.steps += 1
        counters.preemptions += scheduler.preemptions - preemptions
        if step.is_long and (self.baton.wanted or not self._commands.empty()):
            return  # That came too late to be planned for, and too soon to cut this step short.
        try:
            outputs = step.run(lambda part: self._owners[part.sequence].generation.patches(part))
        except StokerError as error:
            for owner in {self._owners[each.sequence] for each in step.slices}:
                self._fail(owner, error)
            return
        if outputs is None:
            self._respite_until = time.monotonic() + _RESPITE * step.seconds
            return
        for part, rows in zip(step.slices, outputs, strict=True):
            if job := self._owners.get(part.sequence):
                job.generation.note_prefill(began)
                self._advance(job, part, rows)
        for sequence in scheduler.waiting:
            if not (job := self._owners[sequence]).reported:
                self._report(job, "queue", 0, 1)
        self._emit()
        for part in step.slices:
            self._archive(model, part)
        counters.model_seconds += step.seconds
        counters.step_seconds += time.monotonic() - began

    def _advance(self, job: _Job, part: Slice, rows: list[Floats]) -> None:
        sequence, generation = part.sequence, job.generation
        if len(part.tokens) > 1 + sequence.forced or job.in_prompt:
            job.in_prompt = not part.samples
            self._report(job, "prefill", sequence.computed + len(part.tokens), len(sequence.tokens))
        if not rows:
            return generation.model.scheduler.commit(part)
        try:
            pieces = generation.advance(sequence, rows, part.draft)
        except StokerError as error:
            return self._fail(job, error)
        except Exception as cause:
            log.exception("A generation failed")
            return self._fail(job, InternalError(f"The generation failed: {cause!r}"))
        guessed = len(pieces) - 1 - sequence.forced
        generation.model.scheduler.commit(part, guessed)
        self.counters.completion_tokens += len(pieces)
        self.counters.drafted_tokens += len(part.draft)
        self.counters.accepted_tokens += guessed
        if pieces[-1].finish_reason:
            self._forget(job, sequence)
        self._hand_over(job, generation.write(pieces))

    def _archive(self, model: Model, part: Slice) -> None:
        if not self._archivist:
            return
        sequence, slot = part.sequence, part.slot
        job = self._owners.get(sequence)
        ended_or_began = (
            not job or job.generation.choices[sequence].generated == 1 + sequence.forced
        )
        landmark = ended_or_began or len(slot.tokens) in sequence.checkpoints
        if landmark or part.samples:
            self._archivist.keep(model, sequence, slot, landmark=landmark)

    def _report(self, job: _Job, stage: Stage, completed: int, total: int) -> None:
        job.reported = True
        self._events.append(partial(job.listener.on_progress, stage, completed, total))
        self._urgent = True

    def _hand_over(self, job: _Job, chunks: list[Chunk]) -> None:
        job.credit -= len(chunks)
        if usage := chunks[-1].usage:
            self.counters.prompt_tokens += usage.prompt_tokens
            self.counters.cached_tokens += usage.prompt_tokens_details.cached_tokens
            self._end(job)
        else:
            self._pause_or_run(job)
        self._events.append(partial(job.listener.on_chunks, chunks))
        self._urgent |= usage is not None or not job.listener.gathering

    def _fail(self, job: _Job, error: StokerError) -> None:
        log.error("%s", error)
        self._end(job, keep_cached=False)
        self._events.append(partial(job.listener.on_error, error))
        self._urgent = True

    def _end(self, job: _Job, *, keep_cached: bool = True) -> None:
        del self._jobs[job.listener]
        for sequence in job.generation.choices:
            self._forget(job, sequence, keep_cached=keep_cached)

    def _forget(self, job: _Job, sequence: Sequence, *, keep_cached: bool = True) -> None:
        job.generation.model.scheduler.remove(sequence, keep_cached=keep_cached)
        self._owners.pop(sequence, None)

    def _pause_or_run(self, job: _Job) -> None:
        """A paused generation gives up its slots, so that it holds up no one."""
        wanted = job.credit > 0 and not job.recalling and self._alone in (None, job.listener)
        if wanted != job.scheduled:
            job.scheduled = wanted
            scheduler = job.generation.model.scheduler
            for sequence in job.generation.unfinished:
                (scheduler.add if wanted else scheduler.remove)(sequence)

    def _start(self, job: _Job) -> None:
        generation = job.generation
        self._jobs[job.listener] = job
        self._owners |= dict.fromkeys(generation.unfinished, job)
        self.counters.requests += 1
        if generation.model not in self._models:
            self._models.append(generation.model)
        if generation.done:  # It was resumed with nothing left but its usage.
            return self._abort(job.listener)
        if self._archivist:
            recalled = partial(self._recalled, job.listener)
            # Choices that have not begun have the same tokens, and need only one look.
            for sequence in {tuple(each.tokens): each for each in generation.unfinished}.values():
                job.recalling += self._archivist.recall(generation.model, sequence, recalled)
        self._pause_or_run(job)

    def _recalled(self, listener: Listener) -> None:
        if job := self._jobs.get(listener):
            job.recalling -= 1
            self._pause_or_run(job)

    def _grant(self, listener: Listener, credit: int) -> None:
        if job := self._jobs.get(listener):
            job.credit += credit
            self._pause_or_run(job)

    def _abort(self, listener: Listener) -> None:
        if job := self._jobs.get(listener):
            self._hand_over(job, job.generation.abort())
            self._emit()

    def _isolate(self, listener: object | None) -> None:
        self._alone = listener
        for job in self._jobs.values():
            self._pause_or_run(job)

    def _retire(self, model: Loaded, then: Command) -> None:
        self._models = [each for each in self._models if each is not model]
        if self._archivist:
            self._archivist.forget(model)
        # Freeing gigabytes takes long enough for other models' streams to notice.
        threading.Thread(target=self._free, args=[model, then], name="unload", daemon=True).start()

    def _free(self, model: Loaded, then: Command) -> None:
        model.close()
        self._post(then)
