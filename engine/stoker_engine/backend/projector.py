"""Wraps mtmd, llama.cpp's multimodal library, which splits images into tiles and encodes them."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from llama_cpp import llama_cpp as native
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from stoker_engine.backend.interruption import EvalCallback
from stoker_engine.backend.native_log import capture_log, log_callback
from stoker_engine.backend.weights import Weights
from stoker_protocol.errors import InternalError, InvalidRequestError, ModelLoadError


class RawTile:
    """One tile of an image, preprocessed but not yet encoded."""

    def __init__(self, projector: mtmd.mtmd_context_p, chunk: mtmd.mtmd_input_chunk_p) -> None:
        copied = mtmd.mtmd_input_chunk_copy(chunk)
        assert copied
        self.handle = copied
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, copied)
        count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        self.positions = mtmd.mtmd_input_chunk_get_n_pos(chunk)
        self.causal = not mtmd.mtmd_decode_use_non_causal(projector, chunk)
        self.offsets = np.arange(count, dtype=np.int32).repeat(4).reshape(count, 4)
        if mtmd.mtmd_decode_use_mrope(projector):
            image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
            assert image
            positions = (mtmd.mtmd_image_tokens_get_decoder_pos(image, 0, i) for i in range(count))
            self.offsets = np.array([(pos.t, pos.y, pos.x, pos.z) for pos in positions], np.int32)


class Projector:
    """A model's vision encoder and projector, loaded from an mmproj file."""

    def __init__(self, path: Path, weights: Weights, threads: int) -> None:
        mtmd.mtmd_log_set(log_callback, ctypes.c_void_p())
        self._eval_callback = EvalCallback()
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = bool(weights.gpu_layers), threads
        params.print_timings = params.warmup = False
        params.image_max_tokens = weights.options.image_max_tokens or params.image_max_tokens
        if weights.gpu_layers:
            params.device = weights.placement.gpu_layers[0][0].address
        else:
            params.cb_eval = self._eval_callback.callback
        with capture_log() as captured:
            handle = mtmd.mtmd_init_from_file(os.fsencode(path), weights.handle, params)
        if not handle:
            raise ModelLoadError(f"its projector {path} cannot be loaded: {captured.reason}")
        self._handle = handle
        self._width = native.llama_model_n_embd_inp(weights.handle)
        if not mtmd.mtmd_support_vision(handle):
            self.close()
            raise ModelLoadError(f"its projector {path} is not for images")

    def split_into_tiles(
        self, width: int, height: int, rgb: bytes
    ) -> Iterator[list[int] | RawTile]:
        """Yield an image's tiles and the delimiter tokens around them. Any thread may call this."""
        marker = mtmd.mtmd_get_marker(self._handle) or b""
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        pixels = (ctypes.c_uint8 * len(rgb)).from_buffer_copy(rgb)
        bitmap = mtmd.mtmd_bitmap_init(width, height, pixels)
        chunks = mtmd.mtmd_input_chunks_init()
        assert bitmap
        assert chunks
        try:
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            with capture_log() as captured:
                failed = mtmd.mtmd_tokenize(self._handle, chunks, ctypes.pointer(text), bitmaps, 1)
            if failed:
                raise InvalidRequestError(f"The model cannot take this image: {captured.reason}")
            for index in range(mtmd.mtmd_input_chunks_size(chunks)):
                chunk = mtmd.mtmd_input_chunks_get(chunks, index)
                assert chunk
                count = ctypes.c_size_t()
                if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                    yield RawTile(self._handle, chunk)
                elif tokens := mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count)):
                    yield [tokens[i] for i in range(count.value)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def encode(self, tile: RawTile, pause: Callable[[], object]) -> NDArray[np.float32]:
        """Compute a tile's embeddings. Only one thread may call this at a time.

        On the CPU, `pause` is called every few operations. It may block, or raise to cancel.
        """
        with self._eval_callback.pausing_with(pause), capture_log() as captured:
            failed = mtmd.mtmd_encode_chunk(self._handle, tile.handle)
        if failed:
            raise InternalError(f"llama.cpp could not encode an image: {captured.reason}")
        rows = mtmd.mtmd_get_output_embd(self._handle)
        return np.ctypeslib.as_array(rows, (len(tile.offsets), self._width)).astype(np.float32)

    def close(self) -> None:
        mtmd.mtmd_free(self._handle)
