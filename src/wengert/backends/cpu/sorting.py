"""A stable merge sort of int64 keys, which carries their positions along."""

from wengert.backends.cpu.builder import INT, POINTER, Function, Register, Variable


def sort_rows() -> Function:
    """Takes the keys, room for twice as many words, the result, the rows, their length and the rows of a task."""
    f = Function("sort_rows", INT, [POINTER, INT, INT])
    arguments, task, _ = f.parameters
    keys, spare, out = ((arguments + 8 * n).load(POINTER) for n in range(3))
    rows, length, chunk = ((arguments + 8 * n).load() for n in range(3, 6))
    size = length * 8  # all positions below are in bytes
    with f.loop(task * chunk, f.least(task * chunk + chunk, rows)) as row:
        result, room = out + row * size, spare + row * size * 2
        source, target = (
            [Variable(f, keys + row * size), Variable(f, result)],
            [Variable(f, room), Variable(f, room + size)],
        )
        with f.loop(0, length) as n:
            (result + n * 8).store(n)
        run = Variable(f, 8)
        with f.forever() as leave:
            with f.unless(run.get() < size):
                leave()
            old, new = [x.get() for x in source], [x.get() for x in target]
            with f.loop(0, size, run.get() * 2) as start:
                middle = f.least(start + run.get(), size)
                _merge(f, old, new, start, middle, f.least(middle + run.get(), size))
            for variable, pointer in zip(source + target, new + old, strict=True):
                variable.set(pointer)
            run.set(run.get() * 2)
        with f.loop(0, size, 8) as n:
            (result + n).store((source[1].get() + n).load())
    f.give(0)
    return f


def _merge(
    f: Function, old: list[Register], new: list[Register], start: Register, middle: Register, end: Register
) -> None:
    """Without a branch on the keys, which could not be predicted."""
    left, right, last = Variable(f, start), Variable(f, middle), end - 8
    with f.loop(start, end, 8) as place:
        i, j = left.get(), right.get()
        is_less = (old[0] + f.least(j, last)).load() < (old[0] + f.least(i, last)).load()
        from_right = (j < end) & (is_less | i.equals(middle))
        chosen, step = f.select(from_right, j, i), from_right.convert("zext", INT) * 8
        for origin, destination in zip(old, new, strict=True):
            (destination + place).store((origin + chosen).load())
        left.set(i + 8 - step)
        right.set(j + step)
