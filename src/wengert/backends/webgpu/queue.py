"""An open connection to an adapter: its memory, its shaders, and the order in which it does things."""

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
_POOLED = 1 << 30  # bytes that are kept for later at most
_SHADERS = 4096  # that are kept for programs yet to come
FAILURE_WORDS = 6  # three int64: the number of the first check that failed, and the least and greatest that it saw


class Pipeline(NamedTuple):
    compiled: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


class Memory:
    """So many words of a buffer, which returns to the pool with this object. Work runs in order, so that is safe."""

    def __init__(self, queue: Queue, words: int) -> None:
        self.buffer = queue.take(words)
        self.queue, self.words = queue, words

    def __del__(self) -> None:
        if hasattr(self, "queue"):
            self.queue.returned.append(self.buffer)


class Queue:
    """`counts` has the uploads, downloads, dispatches, submissions and new buffers so far."""

    def __init__(self, adapter: wgpu.GPUAdapter, limits: Mapping[str, int]) -> None:
        self.device = adapter.request_device_sync(required_limits=dict(limits))
        page = 1 << (limits["max-storage-buffer-binding-size"] // 4).bit_length() - 1
        bindings, groups = (
            limits["max-storage-buffers-per-shader-stage"],
            limits["max-compute-workgroups-per-dimension"],
        )
        self.limits = Limits(min(page, 1 << 29), bindings, groups)
        self.largest = min(limits["max-buffer-size"], 1 << 32)  # bytes; positions are 32-bit integers
        self.lock, self.counts = threading.RLock(), Counter[str]()
        self.returned: list[wgpu.GPUBuffer] = []
        self._pool: defaultdict[int, list[wgpu.GPUBuffer]] = defaultdict(list)
        self._pooled = 0
        self._commands: list[tuple[Pipeline, wgpu.GPUBindGroup, int]] = []
        self._checks: dict[BoundsCheck, int] = {}
        self.may_have_failed = False
        self.pipeline = lru_cache(_SHADERS)(self._pipeline)
        self._bind_group = lru_cache(_SHADERS)(self._new_bind_group)
        self.failure = self.upload(np.zeros(FAILURE_WORDS, uint32))

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except wgpu.GPUOutOfMemoryError as error:
                raise MemoryError(f"the GPU is out of memory: {error}") from None
            except wgpu.GPUError as error:
                raise RuntimeError(f"the GPU has refused the work, or was lost: {error}") from None

    # Memory

    def take(self, words: int) -> wgpu.GPUBuffer:
        if 4 * words > self.largest:
            raise MemoryError(f"a tensor needs {4 * words:,} bytes, but this adapter allows {self.largest:,}")
        unit = 1 << max(words.bit_length() - 4, 2)  # up by an eighth at most, so that like sizes share buffers
        size = min(4 * max(math.ceil(words / unit), 1) * unit, self.largest & ~3)
        while self.returned:
            self._pool[(buffer := self.returned.pop()).size].append(buffer)
            self._pooled += buffer.size
        if self._pool[size]:
            self._pooled -= size
            return self._pool[size].pop()
        self.counts["buffers"] += 1
        if self._pooled > _POOLED:
            self._empty_pool()
        try:
            return self.device.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError:
            self._empty_pool()
            return self.device.create_buffer(size=size, usage=_USAGE)

    def _empty_pool(self) -> None:
        self.submit()
        self._bind_group.cache_clear()
        for buffer in [buffer for buffers in self._pool.values() for buffer in buffers]:
            buffer.destroy()
        self._pool.clear()
        self._pooled = 0

    def upload(self, words: np.ndarray) -> Memory:
        self.submit()  # a write comes before all that is not submitted, which may still use this buffer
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
        self.raise_failure()
        self.counts["downloads"] += 1
        return self._read(memory) if memory.words else np.empty(0, uint32)

    # Checks

    def number_of(self, check: BoundsCheck) -> int:
        return self._checks.setdefault(check, len(self._checks) + 1)

    def wait(self) -> None:
        self.may_have_failed = True
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.may_have_failed:
            self.may_have_failed = False
            number, least, greatest = self._read(self.failure).view(int64).tolist()
            if number:
                self.device.queue.write_buffer(self.failure.buffer, 0, np.zeros(FAILURE_WORDS, uint32))
                list(self._checks)[number - 1].verify(least, greatest)

    # Work

    def _pipeline(self, source: str, writes: tuple[bool, ...]) -> Pipeline:
        """The layout is explicit: an automatic one drops the bindings that are not used."""
        kinds = [{"type": "storage" if is_written else "read-only-storage"} for is_written in writes]
        entries = [{"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": x} for n, x in enumerate(kinds)]
        layout = self.device.create_bind_group_layout(entries=entries)
        compiled = self.device.create_compute_pipeline(
            layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.device.create_shader_module(code=source), "entry_point": "main"},
        )
        return Pipeline(compiled, layout)

    def prepare(self, step: Dispatch) -> Pipeline:
        writes = [is_written for x, is_written in step.buffers.items() for _ in range(self.limits.pages(x))]
        return self.pipeline(step.source, tuple(writes))

    def _new_bind_group(self, pipeline: Pipeline, *buffers: tuple[wgpu.GPUBuffer, int]) -> wgpu.GPUBindGroup:
        page = self.limits.page
        windows = [
            {"buffer": buffer, "offset": 4 * start, "size": 4 * min(page, words - start)}
            for buffer, words in buffers
            for start in range(0, words, page)
        ]
        entries = [{"binding": n, "resource": window} for n, window in enumerate(windows)]
        return self.device.create_bind_group(layout=pipeline.layout, entries=entries)

    def dispatch(self, pipeline: Pipeline, memories: Sequence[Memory], groups: int) -> None:
        """Binding nothing would abort the process, so an empty buffer has one word."""
        bound = self._bind_group(pipeline, *[(x.buffer, max(x.words, 1)) for x in memories])
        self._commands.append((pipeline, bound, groups))

    def submit(self) -> None:
        commands, self._commands = self._commands, []
        if not commands:
            return
        encoder = self.device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        for pipeline, bound, groups in commands:
            rows = math.ceil(groups / self.limits.groups)
            computing.set_pipeline(pipeline.compiled)
            computing.set_bind_group(0, bound)
            computing.dispatch_workgroups(math.ceil(groups / rows), rows)
        computing.end()
        self.device.queue.submit([encoder.finish()])
        self.counts.update(dispatches=len(commands), submissions=1)
