"""The kernel of a `SortStep`: a stable, bottom-up merge sort of int64 keys that moves their indices along."""

from __future__ import annotations

from wengert.backends.cpu.builder import INT, POINTER, Function, Register, StackSlot, kernel_function

_WORD = 8  # The size of a key or an index. All offsets and lengths of runs in this file are in bytes.


def argsort_kernel() -> Function:
    """Return a kernel that writes the indices that sort each row, and overwrites the keys.

    Its arguments are the keys, scratch space of twice their size, the output, the number of rows, the length of a row,
    and the number of rows for each task.
    """
    f = kernel_function("argsort")
    arguments, task, _ = f.parameters
    keys, scratch, out = (arguments.load_word(n, POINTER) for n in range(3))
    rows, length, rows_per_task = (arguments.load_word(n) for n in range(3, 6))
    row_bytes = length * _WORD
    with f.loop(task * rows_per_task, f.minimum(task * rows_per_task + rows_per_task, rows)) as row:
        out_row = out + row * row_bytes
        scratch_row = scratch + row * row_bytes * 2
        # Each pass merges from one pair of arrays, keys and indices, into the other. Then the pairs swap roles.
        source_slots = [StackSlot(f, keys + row * row_bytes), StackSlot(f, out_row)]
        target_slots = [StackSlot(f, scratch_row), StackSlot(f, scratch_row + row_bytes)]
        with f.loop(0, length) as index:
            (out_row + index * _WORD).store(index)
        run_bytes = StackSlot(f, _WORD)
        with f.forever() as break_loop:
            with f.unless(run_bytes.get() < row_bytes):
                break_loop()
            sources = [slot.get() for slot in source_slots]
            targets = [slot.get() for slot in target_slots]
            with f.loop(0, row_bytes, run_bytes.get() * 2) as start:
                middle = f.minimum(start + run_bytes.get(), row_bytes)
                end = f.minimum(middle + run_bytes.get(), row_bytes)
                _emit_merge(f, sources, targets, start, middle, end)
            for slot, pointer in zip(source_slots + target_slots, targets + sources, strict=True):
                slot.set(pointer)
            run_bytes.set(run_bytes.get() * 2)
        sorted_indices = source_slots[1]
        with f.loop(0, row_bytes, _WORD) as offset:
            (out_row + offset).store((sorted_indices.get() + offset).load())
    f.ret(0)
    return f


def _emit_merge(
    f: Function, sources: list[Register], targets: list[Register], start: Register, middle: Register, end: Register
) -> None:
    """Merge the sorted runs `start:middle` and `middle:end`. No branch depends on the keys, as it would mispredict."""
    keys = sources[0]
    left_cursor, right_cursor = StackSlot(f, start), StackSlot(f, middle)
    last = end - _WORD
    with f.loop(start, end, _WORD) as offset:
        left, right = left_cursor.get(), right_cursor.get()
        # The cursor of an exhausted run is clamped, so that its load stays in bounds.
        right_key = (keys + f.minimum(right, last)).load()
        left_key = (keys + f.minimum(left, last)).load()
        right_is_less = right_key < left_key
        takes_right = (right < end) & (right_is_less | left.equals(middle))
        taken = f.select(takes_right, right, left)
        right_step = takes_right.convert("zext", INT) * _WORD
        for source, target in zip(sources, targets, strict=True):
            (target + offset).store((source + taken).load())
        left_cursor.set(left + _WORD - right_step)
        right_cursor.set(right + right_step)
