"""The decode loop, which runs on the decode thread. Other threads post commands to it.

A sequence is paused, freed or preempted only between steps, when the KV cache of every slot holds
exactly the tokens that the slot lists.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from stoker_engine.decoding.disk_cache import DiskCache
from stoker_engine.decoding.kv_offloader import DiskHit, KVOffloader
from stoker_engine.decoding.step import Step
from stoker_engine.models.model import GenerativeModel, LoadedModel
from stoker_engine.output.generation import Generation
from stoker_engine.output.sampler import Floats
from stoker_engine.runtime.compute_lock import ComputeLock
from stoker_engine.runtime.logs import log
from stoker_engine.scheduling.sequence import Sequence, Slice
from stoker_protocol.chunks import ChoiceDelta
from stoker_protocol.completions import Chunk
from stoker_protocol.errors import InternalError, InvalidRequestError, StokerError
from stoker_protocol.results import Counters, QueueStatus, Stage

Command = Callable[[], object]

# After a step is aborted for other work, no step yields for this many times the time that was
# lost. Otherwise a steady flow of short requests would starve a long prompt.
_YIELD_COOLDOWN = 3
_MAX_UNDELIVERED_STEPS = 32


class GenerationListener(Protocol):
    """Receives a generation's chunks, progress and failure. It is called on the event loop."""

    @property
    def gathering(self) -> bool:
        """Whether it will call `deliver_outputs` on a timer, so its chunks need no wake-up."""

    def on_chunks(self, chunks: list[Chunk]) -> None: ...
    def on_progress(self, stage: Stage, completed: int, total: int) -> None: ...
    def on_error(self, error: StokerError) -> None: ...


class PreparedGeneration(NamedTuple):
    """A generation that is ready to be submitted, with its prefixes that are on disk."""

    generation: Generation
    disk_hits: list[DiskHit]


@dataclass(slots=True)
class StepOutput:
    """Everything that one step has for the event loop."""

    progress: dict[GenerationListener, tuple[Stage, int, int]] = field(default_factory=dict)
    chunks: dict[GenerationListener, list[Chunk]] = field(default_factory=dict)
    errors: dict[GenerationListener, StokerError] = field(default_factory=dict)

    @property
    def urgent(self) -> bool:
        awaited = (chunks[-1].usage or not each.gathering for each, chunks in self.chunks.items())
        return bool(self.progress or self.errors) or any(awaited)

    def deliver(self) -> None:
        for listener, progress in self.progress.items():
            listener.on_progress(*progress)
        for listener, chunks in self.chunks.items():
            listener.on_chunks(chunks)
        for listener, error in self.errors.items():
            listener.on_error(error)


@dataclass(eq=False, slots=True)
class _Job:
    """A generation, with the state of its flow control."""

    generation: Generation
    listener: GenerationListener
    credit: float
    """How many more chunks its reader has room for."""
    disk_reads: int = 0
    """How many of its prefixes are being read from disk."""
    scheduled: bool = False
    reported: bool = False
    """Whether its listener has been sent any progress."""
    in_prefill: bool = True


_Sampled = dict[_Job, list[ChoiceDelta] | StokerError]


class DecodeLoop:
    """Advances the generations of all loaded models, one step at a time."""

    def __init__(
        self, post: Callable[[Command], object], disk: DiskCache | None, *, standby: bool = False
    ) -> None:
        """`post` runs a function on the event loop. With a `standby`, states are saved sooner."""
        self._post = post
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._offloader = disk and KVOffloader(disk, self._commands.put, standby=standby)
        self._no_yield_until = self._no_delay_until = 0.0
        self._jobs: dict[GenerationListener, _Job] = {}
        self._job_of: dict[Sequence, _Job] = {}
        self._models: list[GenerativeModel] = []
        self._isolated: object | None = None
        self._outputs: deque[StepOutput] = deque()
        self._thread = threading.Thread(target=self._run, name="decode", daemon=True)
        self.compute_lock = ComputeLock(self._abort_long_step)
        self.counters = Counters()
        self.step: Step | None = None
        """The step that is running now."""
        self._thread.start()

    # Any thread may call these.

    def prepare(self, generation: Generation) -> PreparedGeneration:
        """Search the disk cache on the caller's thread, as that takes time for each token."""
        sequences = generation.distinct_sequences
        hits = self._offloader.search(generation.model, sequences) if self._offloader else []
        return PreparedGeneration(generation, hits)

    def submit(
        self, prepared: PreparedGeneration, listener: GenerationListener, credit: float
    ) -> None:
        job = _Job(prepared.generation, listener, credit)
        self._commands.put(partial(self._start, job, prepared.disk_hits))
        if step := self.step:
            step.yield_to(job.generation.rank)

    def add_credit(self, listener: GenerationListener, credit: int) -> None:
        self._commands.put(partial(self._add_credit, listener, credit))
        if (step := self.step) and (job := self._jobs.get(listener)) and job.credit <= 0:
            step.yield_to(job.generation.rank)

    def abort(self, listener: GenerationListener) -> None:
        step, job = self.step, self._jobs.get(listener)
        self._commands.put(partial(self._abort, listener))
        if step and job:
            step.abort_if_mostly(job.generation.choices)

    def isolate(self, listener: object | None) -> None:
        """Pause every generation but this listener's. None lets them all run again."""
        self._commands.put(partial(self._isolate, listener))

    def unload_model(self, model: LoadedModel, on_freed: Command) -> None:
        """Free a model, and then call `on_freed` on the event loop."""
        self._commands.put(partial(self._unload_model, model, on_freed))

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def queue_status(self) -> QueueStatus:
        schedulers = [model.scheduler for model in list(self._models)]
        running = sum(len(each.running) for each in schedulers)
        waiting = sum(len(each.waiting) for each in schedulers)
        return QueueStatus(running, waiting, max(len(self._job_of) - running - waiting, 0))

    def _abort_long_step(self) -> None:
        if (step := self.step) and step.is_long:
            step.yield_to(0)

    # These run on the event loop.

    def deliver_outputs(self) -> None:
        while self._outputs:
            self._outputs.popleft().deliver()

    def repeat_progress(self) -> None:
        """Report a long step's progress again, so that no caller's timeout expires during it."""
        for part in step.slices if (step := self.step) and step.is_long else ():
            if job := self._job_of.get(sequence := part.sequence):
                job.listener.on_progress("prefill", sequence.computed, len(sequence.tokens))

    # The rest runs on the decode thread.

    def _run(self) -> None:
        while True:
            self._commands.get()()
            if self._next_model():
                with self.compute_lock:
                    was_idle = True
                    while model := self._next_model():
                        model.adjust_threads(was_idle=was_idle)
                        self._step(model)
                        self.step, was_idle = None, False
                        self._models.remove(model)  # Models take turns.
                        self._models.append(model)
                        self.compute_lock.yield_if_contended()
            self._do_idle_work()

    def _do_idle_work(self) -> None:
        for model in self._models:
            while self._commands.empty() and not self.compute_lock.held:
                if not next(model.idle_work, False):
                    break

    def _next_model(self) -> GenerativeModel | None:
        """Run the commands that have arrived, and return a model that has work, if any."""
        while not self._commands.empty():
            self._commands.get()()
        return next((each for each in self._models if each.scheduler.busy), None)

    def _step(self, model: GenerativeModel) -> None:
        if (step := self._schedule(model)) is None:
            return
        step.propose_drafts()
        if (logits := self._decode(step)) is None:
            return
        model.scheduler.commit(step.slices)
        sampled = self._sample(step, logits)
        self._emit(self._update_jobs(sampled, self._progress(step)))
        self._save_prefixes(step)
        self.counters.model_seconds += step.model_seconds
        self.counters.step_seconds += time.monotonic() - step.began

    def _schedule(self, model: GenerativeModel) -> Step | None:
        preemptions = model.scheduler.preemptions
        others_busy = any(each.scheduler.busy for each in self._models if each is not model)
        self.step = step = Step(
            model,
            others_wait=self.compute_lock.contended or others_busy,
            may_yield=time.monotonic() >= self._no_yield_until,
            may_delay_streams=time.monotonic() >= self._no_delay_until,
            on_progress=self.compute_lock.note_progress,
        )
        self.counters.steps += 1
        self.counters.preemptions += model.scheduler.preemptions - preemptions
        # Work that arrived during scheduling could not see this step, and so could not abort it.
        # Schedule again, so that it does not wait behind a long step.
        missed_work = self.compute_lock.contended or not self._commands.empty()
        return None if step.is_long and missed_work else step

    def _decode(self, step: Step) -> list[list[Floats]] | None:
        try:
            logits = step.decode(lambda part: self._job_of[part.sequence].generation.patches(part))
        except StokerError as error:
            failed: _Sampled = {self._job_of[each.sequence]: error for each in step.slices}
            self._emit(self._update_jobs(failed, StepOutput()))
            return None
        if logits is None:
            self._no_yield_until = time.monotonic() + _YIELD_COOLDOWN * step.model_seconds
        elif step.delays_streams:  # The streams then get short steps for as long.
            self._no_delay_until = time.monotonic() + step.model_seconds
        return logits

    def _sample(self, step: Step, logits: list[list[Floats]]) -> _Sampled:
        sampled: _Sampled = {}
        for part, rows in zip(step.slices, logits, strict=True):
            job = self._job_of[part.sequence]
            job.generation.note_prefill(step.began)
            if rows and isinstance(deltas := sampled.setdefault(job, []), list):
                try:
                    deltas += self._sample_slice(job.generation, part, rows)
                except StokerError as error:
                    sampled[job] = error
                except Exception as cause:
                    log.exception("A generation failed")
                    sampled[job] = InternalError(f"The generation failed: {type(cause).__name__}")
        return sampled

    def _sample_slice(
        self, generation: Generation, part: Slice, rows: list[Floats]
    ) -> list[ChoiceDelta]:
        sequence = part.sequence
        if part.scored:
            generation.score_prompt(part, rows[: part.scored])
        if not part.samples:
            return []
        length = len(sequence.tokens)
        deltas = generation.advance(sequence, rows[part.scored :], part.draft)
        added = len(sequence.tokens) - length
        if part.draft:
            accepted = added - 1 - sequence.forced
            generation.model.scheduler.accept_draft(part, accepted)
            self.counters.drafted_tokens += len(part.draft)
            self.counters.accepted_tokens += accepted
        self.counters.completion_tokens += added
        return deltas

    def _progress(self, step: Step) -> StepOutput:
        output = StepOutput()
        for part in step.slices:
            job = self._job_of[part.sequence]
            if job.in_prefill or not part.samples:
                job.in_prefill, job.reported = not part.samples, True
                total = part.end if part.samples else len(part.sequence.tokens)
                output.progress[job.listener] = ("prefill", part.end, total)
        for sequence in step.model.scheduler.waiting:
            if not (job := self._job_of[sequence]).reported:
                job.reported = True
                output.progress[job.listener] = ("queue", 0, 1)
        return output

    def _update_jobs(self, sampled: _Sampled, output: StepOutput) -> StepOutput:
        """Free, end or pause the sequences of a step that is over, and write their chunks."""
        for job, result in sampled.items():
            if isinstance(result, StokerError):
                # A bad request, such as a grammar that fails in mid-answer, is no worker failure.
                level = logging.INFO if isinstance(result, InvalidRequestError) else logging.ERROR
                log.log(level, "%s", result)
                self._end(job, keep_cached=False)
                output.errors[job.listener] = result
            elif result:
                for delta in result:
                    if delta.finish_reason:
                        self._free(job, job.generation.sequences[delta.index])
                output.chunks[job.listener] = self._spend_credit(job, job.generation.write(result))
        return output

    def _emit(self, output: StepOutput) -> None:
        """Waking the event loop takes a core from the model, so it is done only when needed."""
        if output.progress or output.chunks or output.errors:
            self._outputs.append(output)
            if output.urgent or len(self._outputs) >= _MAX_UNDELIVERED_STEPS:
                self._post(self.deliver_outputs)

    def _save_prefixes(self, step: Step) -> None:
        if not self._offloader:
            return
        for part in step.slices:
            sequence, slot = part.sequence, part.slot
            job = self._job_of.get(sequence)
            # A later prompt may continue from the end of this prompt, or from that of its answer.
            at_an_end = not job or job.generation.choices[sequence].generated == 1 + sequence.forced
            at_boundary = at_an_end or len(slot.tokens) in sequence.checkpoints
            self._offloader.save(step.model, part, at_boundary=at_boundary)

    def _spend_credit(self, job: _Job, chunks: list[Chunk]) -> list[Chunk]:
        job.credit -= len(chunks)
        if usage := chunks[-1].usage:
            self.counters.prompt_tokens += usage.prompt_tokens
            self.counters.cached_tokens += usage.prompt_tokens_details.cached_tokens
            self._end(job)
        else:
            self._update_runnable(job)
        return chunks

    def _end(self, job: _Job, *, keep_cached: bool = True) -> None:
        del self._jobs[job.listener]
        for sequence in job.generation.sequences:
            self._free(job, sequence, keep_cached=keep_cached)

    def _free(self, job: _Job, sequence: Sequence, *, keep_cached: bool = True) -> None:
        job.generation.model.scheduler.remove(sequence, keep_cached=keep_cached)
        self._job_of.pop(sequence, None)

    def _update_runnable(self, job: _Job) -> None:
        """A paused generation gives up its slots, so that it holds up no other."""
        runnable = job.credit > 0 and not job.disk_reads and self._isolated in (None, job.listener)
        if runnable != job.scheduled:
            job.scheduled = runnable
            scheduler = job.generation.model.scheduler
            for sequence in job.generation.unfinished:
                (scheduler.add if runnable else scheduler.remove)(sequence)

    # The commands, which run between steps.

    def _start(self, job: _Job, disk_hits: list[DiskHit]) -> None:
        generation = job.generation
        self._jobs[job.listener] = job
        self._job_of |= dict.fromkeys(generation.unfinished, job)
        self.counters.requests += 1
        if generation.model not in self._models:
            self._models.append(generation.model)
        if generation.done:  # It was resumed with nothing left to send but its usage.
            return self._abort(job.listener)
        if self._offloader:
            on_read = partial(self._on_disk_read, job.listener)
            for hit in disk_hits:
                job.disk_reads += self._offloader.start_restore(generation.model, hit, on_read)
        self._update_runnable(job)

    def _on_disk_read(self, listener: GenerationListener) -> None:
        if job := self._jobs.get(listener):
            job.disk_reads -= 1
            self._update_runnable(job)

    def _add_credit(self, listener: GenerationListener, credit: int) -> None:
        if job := self._jobs.get(listener):
            job.credit += credit
            self._update_runnable(job)

    def _abort(self, listener: GenerationListener) -> None:
        if job := self._jobs.get(listener):
            chunks = self._spend_credit(job, job.generation.abort())
            self._emit(StepOutput(chunks={listener: chunks}))

    def _isolate(self, listener: object | None) -> None:
        self._isolated = listener
        for job in self._jobs.values():
            self._update_runnable(job)

    def _unload_model(self, model: LoadedModel, on_freed: Command) -> None:
        self._models = [each for each in self._models if each is not model]
        if self._offloader:
            self._offloader.cancel_restores(model)

        def close() -> None:
            model.close()
            self._post(on_freed)

        # Freeing gigabytes takes long enough for other models' streams to notice.
        threading.Thread(target=close, name="unload", daemon=True).start()
