"""An open WebGPU adapter: its pool of buffers, its compiled shaders and its queue of dispatches.

An *adapter* is WebGPU's name for a GPU. A *dispatch* is one launch of a compiled shader (a *pipeline*) on a set of
buffers (a *bind group*). A buffer that is too large for one binding is bound in several pieces, called *pages*.
"""

from __future__ import annotations

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import wgpu

from wengert.backends.webgpu.shader import Dispatch, Limits
from wengert.core.dtypes import int64, uint32
from wengert.ops.gathering import BoundsCheck

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_MAX_POOL_BYTES = 1 << 30  # If the free buffers exceed this, they are destroyed before a new buffer is created.
_CACHE_SIZE = 4096  # The number of pipelines, and of bind groups, that are kept for reuse.
# A shader cannot raise, so it notes a bad index in the *failure record*. That buffer holds three int64: the id of the
# first bounds check that failed, or 0 if none has, and the least and the greatest index that the check saw.
FAILURE_WORDS = 6


class Pipeline(NamedTuple):
    """A compiled shader, and the layout of its bindings."""

    compiled: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


class Memory:
    """The first `words` 32-bit words of a GPU buffer. The buffer returns to the pool when this object is deleted.

    Pending dispatches may still use the buffer then. That is safe, because the queue runs its work in order.
    """

    def __init__(self, queue: Queue, words: int) -> None:
        self.buffer = queue.allocate(words)
        self.queue, self.words = queue, words

    def __del__(self) -> None:
        if hasattr(self, "queue"):  # The allocation may have failed.
            self.queue.released.append(self.buffer)


class Queue:
    """Allocates memory on one adapter, and runs transfers and dispatches in order. Use it only within `in_use`.

    Attributes:
        counts: Running totals of uploads, uploaded bytes, downloads, dispatches, submissions and created buffers.
        released: The buffers of deleted `Memory` objects, which `allocate` moves to the pool. A finalizer may run at
            any time, so it does not touch the pool itself.
        may_have_failed: Whether a bounds check has been dispatched since the failure record was last read.
    """

    def __init__(self, adapter: wgpu.GPUAdapter, limits: Mapping[str, int]) -> None:
        self.device = adapter.request_device_sync(required_limits=dict(limits))
        binding_words = limits["max-storage-buffer-binding-size"] // 4
        self.limits = Limits(
            # Round down to a power of two, and to at most 2 GiB.
            page_words=min(1 << (binding_words.bit_length() - 1), 1 << 29),
            max_bindings=limits["max-storage-buffers-per-shader-stage"],
            max_groups=limits["max-compute-workgroups-per-dimension"],
        )
        self.max_buffer_bytes = min(limits["max-buffer-size"], 1 << 32)  # Shaders compute positions in 32 bits.
        self.lock = threading.RLock()
        self.counts = Counter[str]()
        self.released: list[wgpu.GPUBuffer] = []
        self._pool: defaultdict[int, list[wgpu.GPUBuffer]] = defaultdict(list)  # The free buffers, by size in bytes.
        self._pool_bytes = 0
        self._pending: list[tuple[Pipeline, wgpu.GPUBindGroup, int]] = []
        self._check_ids: dict[BoundsCheck, int] = {}
        self.may_have_failed = False
        self._cached_pipeline = lru_cache(_CACHE_SIZE)(self._create_pipeline)
        self._cached_bind_group = lru_cache(_CACHE_SIZE)(self._create_bind_group)
        self.failure_record = self.upload(np.zeros(FAILURE_WORDS, uint32))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the queue's lock, and translate wgpu's errors to Python's built-in exceptions."""
        with self.lock:
            try:
                yield
            except wgpu.GPUOutOfMemoryError as error:
                raise MemoryError(f"the GPU is out of memory: {error}") from None
            except wgpu.GPUError as error:
                raise RuntimeError(f"the GPU has refused the work, or was lost: {error}") from None

    # Memory

    def allocate(self, words: int) -> wgpu.GPUBuffer:
        """Return a buffer of at least `words` words, from the pool if possible."""
        if 4 * words > self.max_buffer_bytes:
            raise MemoryError(f"a tensor needs {4 * words:,} bytes, but this adapter allows {self.max_buffer_bytes:,}")
        # Round the size up by at most an eighth, so that tensors of similar sizes can reuse each other's buffers.
        unit = 1 << max(words.bit_length() - 4, 2)
        size = min(4 * max(math.ceil(words / unit), 1) * unit, self.max_buffer_bytes & ~3)
        while self.released:
            buffer = self.released.pop()
            self._pool[buffer.size].append(buffer)
            self._pool_bytes += buffer.size
        if self._pool[size]:
            self._pool_bytes -= size
            return self._pool[size].pop()
        self.counts["buffers"] += 1
        if self._pool_bytes > _MAX_POOL_BYTES:
            self._empty_pool()
        try:
            return self.device.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError:
            self._empty_pool()
            return self.device.create_buffer(size=size, usage=_USAGE)

    def _empty_pool(self) -> None:
        self.submit()
        self._cached_bind_group.cache_clear()
        for buffer in [buffer for buffers in self._pool.values() for buffer in buffers]:
            buffer.destroy()
        self._pool.clear()
        self._pool_bytes = 0

    def upload(self, words: np.ndarray) -> Memory:
        # A write would overtake the pending dispatches, which may still use the buffer that the pool hands out.
        self.submit()
        memory = Memory(self, words.size)
        if words.size:
            self.device.queue.write_buffer(memory.buffer, 0, words)
            self.counts["uploads"] += 1
            self.counts["bytes uploaded"] += words.nbytes
        return memory

    def _read(self, memory: Memory) -> np.ndarray:
        self.submit()
        return np.frombuffer(self.device.queue.read_buffer(memory.buffer, 0, 4 * memory.words), uint32)

    def download(self, memory: Memory) -> np.ndarray:
        self.raise_if_check_failed()
        self.counts["downloads"] += 1
        return self._read(memory) if memory.words else np.empty(0, uint32)

    # Bounds checks

    def register_check(self, check: BoundsCheck) -> int:
        """Return the id that stands for `check` in the failure record. The ids start at 1."""
        return self._check_ids.setdefault(check, len(self._check_ids) + 1)

    def wait(self) -> None:
        """Block until all work is done, and raise the error of a failed check."""
        self.may_have_failed = True  # Reading the failure record waits for all earlier work.
        self.raise_if_check_failed()

    def raise_if_check_failed(self) -> None:
        """Raise the error of the first bounds check that has failed, if any, and clear the failure record."""
        if self.may_have_failed:
            self.may_have_failed = False
            check_id, least, greatest = self._read(self.failure_record).view(int64).tolist()
            if check_id:
                self.device.queue.write_buffer(self.failure_record.buffer, 0, np.zeros(FAILURE_WORDS, uint32))
                list(self._check_ids)[check_id - 1].verify(least, greatest)

    # Dispatches

    def _create_pipeline(self, source: str, writes: tuple[bool, ...]) -> Pipeline:
        """Compile a shader. The layout is explicit, because an automatic layout would drop unused bindings."""
        kinds = [{"type": "storage" if is_written else "read-only-storage"} for is_written in writes]
        entries = [{"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": x} for n, x in enumerate(kinds)]
        layout = self.device.create_bind_group_layout(entries=entries)
        compiled = self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.device.create_shader_module(code=source), "entry_point": "main"},
        )
        return Pipeline(compiled, layout)

    def prepare(self, dispatch: Dispatch) -> Pipeline:
        """Return the compiled shader of `dispatch`."""
        writes = [is_written for x, is_written in dispatch.buffers.items() for _ in range(self.limits.page_count(x))]
        return self._cached_pipeline(dispatch.source, tuple(writes))

    def _create_bind_group(self, pipeline: Pipeline, *buffers: tuple[wgpu.GPUBuffer, int]) -> wgpu.GPUBindGroup:
        """Bind every page of `buffers`, each of which is given with its length in words."""
        page_words = self.limits.page_words
        pages = [
            {"buffer": buffer, "offset": 4 * start, "size": 4 * min(page_words, words - start)}
            for buffer, words in buffers
            for start in range(0, words, page_words)
        ]
        entries = [{"binding": n, "resource": page} for n, page in enumerate(pages)]
        return self.device.create_bind_group(layout=pipeline.layout, entries=entries)

    def dispatch(self, pipeline: Pipeline, memories: Sequence[Memory], groups: int) -> None:
        """Queue a launch of `pipeline` on `groups` workgroups. It starts at the next `submit`."""
        # An empty binding would abort the process, so an empty buffer is bound with one word.
        bind_group = self._cached_bind_group(pipeline, *[(x.buffer, max(x.words, 1)) for x in memories])
        self._pending.append((pipeline, bind_group, groups))

    def submit(self) -> None:
        """Send the pending dispatches to the GPU, without waiting for them to finish."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        encoder = self.device.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()
        for pipeline, bind_group, groups in pending:
            rows = math.ceil(groups / self.limits.max_groups)
            compute_pass.set_pipeline(pipeline.compiled)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(math.ceil(groups / rows), rows)
        compute_pass.end()
        self.device.queue.submit([encoder.finish()])
        self.counts.update(dispatches=len(pending), submissions=1)
