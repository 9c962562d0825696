"""Makes a real worker misbehave. Python runs this at start when its folder is on PYTHONPATH.

A prompt's first byte picks a fault in the decode loop, and a model's file name one in its load.
"""

import os
import re
import resource
import time

CRASH, HANG, CRASH_LATE, SPIN, CRASH_IN_DRAFT = 1, 2, 3, 4, 5


def follow_script(tokens, generated, rows):
    """A prompt that holds `<<1 2 3>>` has the model favour those tokens, in that order."""
    if scripts := re.findall(r"<<([\d ]*)>>", "".join(chr(max(t, 0)) for t in tokens)):
        for row, token in zip(rows, scripts[-1].split()[generated:], strict=False):
            row[int(token)] += 50


def install():
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    from stoker_engine.backend.context import LlamaContext
    from stoker_engine.backend.embedding import EmbeddingContext
    from stoker_engine.backend.weights import Weights
    from stoker_engine.output.generation import Generation

    decode, load, advance = LlamaContext.decode, Weights.__init__, Generation.advance
    encode = EmbeddingContext.encode

    def slow_encode(self, *arguments):
        time.sleep(float(os.environ.get("SECONDS_PER_EMBEDDING", 0)))
        return encode(self, *arguments)

    def slow_decode(self, entries, *arguments):
        if self._weights.is_slowed:
            tokens = sum(len(entry[2]) for entry in entries)
            time.sleep(float(os.environ.get("SECONDS_PER_STEP", 0)))
            time.sleep(float(os.environ.get("SECONDS_PER_TOKEN", 0)) * tokens)
        return decode(self, entries, *arguments)

    def faulty_load(self, paths, *arguments, **keywords):
        if keywords.get("no_alloc"):
            return load(self, paths, *arguments, **keywords)
        if paths[0].stem == "crashes":
            os.abort()
        for step in range(30 if paths[0].stem == "slow" else 0):
            if not arguments[-1](step / 30):
                break
            time.sleep(0.1)
        load(self, paths, *arguments, **keywords)
        self.is_slowed = not paths[0].stem.startswith("draft")

    def faulty_advance(self, sequence, *arguments):
        fault = sequence.tokens[0]
        if fault == CRASH or (fault == CRASH_LATE and len(sequence.tokens) > 20):
            os.abort()
        if fault == CRASH_IN_DRAFT and arguments[1]:
            os.abort()
        if fault == HANG:
            time.sleep(3600)
        spin_until = time.monotonic() + 4 * (fault == SPIN)
        while time.monotonic() < spin_until:
            pass
        follow_script(sequence.tokens, self.choices[sequence].generated, arguments[0])
        return advance(self, sequence, *arguments)

    LlamaContext.decode, Weights.__init__, Generation.advance = (
        slow_decode,
        faulty_load,
        faulty_advance,
    )
    EmbeddingContext.encode = slow_encode


def crash_after_each_delete():
    """The worker dies after it has deleted something, and before it has replied."""
    from stoker_engine.server.durable.answers import DurableAnswers
    from stoker_engine.store.store import Store

    delete_answer, delete_model = DurableAnswers.delete, Store.delete

    async def delete_answer_and_crash(*arguments):
        await delete_answer(*arguments)
        os.abort()

    def delete_model_and_crash(*arguments):
        delete_model(*arguments)
        os.abort()

    DurableAnswers.delete, Store.delete = delete_answer_and_crash, delete_model_and_crash


if "STOKER_WORKER_SETTINGS" in os.environ:
    if "CRASH_AT_START" in os.environ:
        os.write(2, b"libcuda.so.1: cannot open shared object file\n")
        os._exit(127)
    install()
    if "CRASH_AFTER_DELETE" in os.environ:
        crash_after_each_delete()
