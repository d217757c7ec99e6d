"""A converted function gives the results of Python, and its loops are compiled unless only Python can run them."""

import collections
import dataclasses
import functools
import math
import random

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_close
from tests.support.heavy import sample_cases

X = np.array([0.3, -1.2, 0.8, 1.7, -0.4, 0.1, 0.9])
TABLE = np.linspace(1.0, 2.0, 7)
Pair = collections.namedtuple("Pair", "first second")
COMPILED, UNROLLED = [], []


def compiled(f):
    COMPILED.append(f)
    return f


def unrolled(reason):
    return lambda f: UNROLLED.append((f, reason)) or f


def check_against_python(f):
    """Compare the results, and the writes to the argument, for two inputs. Return the notes of `explain`."""
    jitted = wg.jit(wg.autograph(f))
    with wg.default_dtype(wg.float64):
        for values in (X, -X[::-1]):
            ours, theirs = wg.tensor(values), wg.tensor(values)
            results = [wg.tree.leaves(result) for result in ((jitted(ours), ours), (f(theirs), theirs))]
            for actual, expected in zip(*results, strict=True):
                assert_close(actual, expected, 1e-12)
    return [line for line in jitted.explain().splitlines() if ", because" in line]


# Variables


@compiled
def first_assigned_inside(x):
    for i in range(len(x)):
        last = x[i] * 2
        if x[i] > 0:
            positive = x[i]
    return last, positive, i


@compiled
def zero_steps_keep_the_values(x):
    total, i = 1.5, -7
    for i in range(int((x[0] > 0) * 3)):
        total = total * x[i]
    return total, i


@compiled
def an_int_becomes_a_float(x):
    t, total = 0, 0
    for v in x:
        t += 0.25
        total += t * v
    return t, total


@compiled
def a_number_becomes_a_vector(x):
    total = 0.0
    for i in range(len(x)):
        total += x * x[i]
    return total


@compiled
def starts_as_none(x):
    previous, total = None, 0.0
    for v in x:
        if previous is not None:
            total = total + previous * v
        previous = v
    return total


@compiled
def temporaries_of_any_shape(x):
    total, scratch = 0.0, wg.ones((2, 2))
    for v in x:
        if v > 0:
            scratch = x[:3] * v
            total = total + scratch.sum()
        else:
            scratch = "negative"
    return total


@compiled
def containers(x):
    pair, table = Pair(x[0], 1.0), {"b": x * 1, "a": [0.0]}
    for v in x:
        pair = Pair(pair.second + v, pair.first)
        table = {"b": table["b"] * v, "a": [table["a"][0] + v]}
    return pair, table


@dataclasses.dataclass
class Particle:
    position: object
    speed: object = 0.0


@compiled
def a_dataclass(x):
    particle = Particle(x[:2])
    for v in x:
        particle = Particle(particle.position + particle.speed, v) if v > 0 else Particle(-particle.position)
    return particle.position, particle.speed


@unrolled("chooses between containers")
def a_choice_between_objects(x):
    first, second = Particle(x[0]), Particle(x[1])
    chosen = first if x[0] > 0 else second
    chosen.speed = 2.0
    return first.speed, second.speed


@compiled
def a_constant_that_is_never_changed(x):
    size = 3
    for v in x:
        if len(x) > 100:
            size = 4
        x[0] += v
    return wg.ones(size)


@compiled
def closures_and_nonlocal(x):
    total, scale = 0.0, 1.0

    def add(v):
        nonlocal total
        total = total + v * scale

    for i in range(len(x)):
        scale = i / 2
        add(x[i])
    return total


@compiled
def annotations_and_assignment_expressions(x):
    i: int = 0
    total: float
    total = 0.0
    while (v := x[i]) < 1 and i < 5:
        step: int = 1
        total, i = total + v, i + step
    return total, v


# Exits


@compiled
def nested_exits(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            if x[j] < 0:
                continue
            if x[i] * x[j] > 1.3:
                return total, i, j
            if x[j] > x[i]:
                break
            total = total + x[j]
        else:
            total = total * 2
            continue
        total = total - 1
    return total, -1, -1


@compiled
def break_in_else(x):
    count = 0
    while count < 6:
        count += 1
        for v in x[:3]:
            if v * count > 2:
                break
        else:
            if count > 3:
                break
            continue
        x[count] = 0
    else:
        count = -1
    return count


@compiled
def exit_inside_with(x):
    for i in range(len(x)):
        with wg.no_grad():
            if x[i] > 1:
                break
            x[i] *= 2
        x[i] += 1


@compiled
def endless_loop_with_return(x):
    y = abs(x) + 1
    while True:
        y = y * 1.5
        if y.sum() > 100:
            return y


@compiled
def short_circuits(x):
    total = 0.0
    for i in range(len(x) + 3):
        if i >= len(x) or not -1 < x[i] <= 0.8 < x[i] + 1:
            total = total + (i < len(x) and x[i] > 0) + (i % 2 or 0.5)
        total = total + (x[i] if i in (1, 4) else 0.0) + (i not in [2, 3])
    return total


@compiled
def assertions_that_hold(x):
    for i in range(len(x)):
        assert x[i] < 5, "too large"
        if x[i] < -5:
            raise ValueError("too small")
        x[i] *= i


# What a loop goes over


@compiled
def ranges(x):
    total, stride = 0.0, int(x[0] > 0) * 5 - 2
    for i in range(6, 0, -2):
        for j in range(3, 3 + i * stride // 3, stride):
            total = total * 0.9 + x[i] * j
        for j in reversed(range(1, i, 2)):
            total = total * 0.8 + j
    return total


@compiled
def enumerate_zip_and_reversed(x):
    total = 0.0
    for n, (a, b, c) in enumerate(zip(x, reversed(x[1:]), range(2, 99, 3), strict=False), 5):
        total = total * 0.5 + n * a - b * c
    for n, row in enumerate(x[:6].reshape(3, 2)):
        row *= n
    return total


@compiled
def numpy_arrays(x):
    total = 0.0
    for i, weight in enumerate(TABLE):
        total = total + weight * x[i] + TABLE[i - 1] + (i * np.arange(3) / 7).sum()
    return total


@compiled
def slices_that_grow(x):
    for i in range(len(x)):
        part = x[:i]
        if len(part) > 1 and part.shape[0] < 5:
            x[i] += part.sum() / len(part)
        for v in reversed(part):
            x[0] += 0.1 * v


# Python's numbers and builtins


@compiled
def integer_arithmetic(x):
    seed, total = 1, x[0] * 0
    for i in range(len(x)):
        seed = (seed * 1103515245 + 12345) % 2**31
        total = total + ((i > 1) + (i > 2)) * -(i > 3) + (i + 1) ** -1 + (-1) ** i + (i - 3) // 2 + round(i / 2) % 2
    return seed, total


@compiled
def checksum(x):
    crc = 0xFFFF
    for byte in wnp.asarray(abs(x) * 100).astype(wnp.uint8):
        current = 0xFF & byte
        for _ in range(8):
            crc = (crc >> 1) ^ 0x8408 if (crc & 1) ^ (current & 1) else crc >> 1
            current >>= 1
    return (~crc & 0xFFFF) << 8


@compiled
def min_and_max(x):
    nan, out = x[0] * math.nan, wg.zeros((7, 6))
    for i, v in enumerate(x):
        out[i, 0], out[i, 1], out[i, 2] = min(nan, v), min(v, nan), max([v, 0.5, i])
        out[i, 3], out[i, 4], out[i, 5] = 1 / min(abs(v) * 0, -0.0), min(x), max(x * v)
    return out


@compiled
def conversions_and_math(x):
    total = 0.0
    for v in x:
        total += math.exp(v) + math.atan2(v, 2) + x[int(v * 2)] + math.floor(v) + float(v) * bool(v > 0)
        total += math.isnan(v) + isinstance(int(v), int) + (type(float(v)) is float)
    return total


@compiled
def generators(x):
    total = sum(x)
    for i in range(len(x)):
        total = total + sum(x[j] * v for j, v in zip(range(i), x, strict=False) if v > 0)
        total = total + any(x[j] > 1 for j in range(i, 7)) + all(x[j] < 0.85 for j in range(i, 7)) + any(x > i)
    return total


@unrolled("only Python's integers")
def integers_beyond_64_bits(x):
    factorial, total = 1, x[0] * 0
    for k in range(1, 25):
        factorial *= k
        total = total + x[0] ** k * (1 / factorial)
    return total


@unrolled("only Python's integers")
def negative_exponents(x):
    for k in range(len(x)):
        x[k] *= 10**-k


# Aliases


@compiled
def a_view_that_is_held_across_writes(x):
    a = x[:, None] * x
    for i in range(1, len(x)):
        row, column = a[i], a[:, i]
        for j in range(len(x)):
            row[j] += 0.1 * a[i - 1, j] + 0.1 * column[j]
    return a


@compiled
def swaps_of_arguments(x):
    old, new, spare = x, x * 0, x * 2
    for _ in range(8):
        new[1:] = old[:-1] + 0.5 * spare[1:]
        old, new, spare = new, spare, old
    old[0] = 5
    return old, new, spare


@compiled
def a_swap_in_a_while_loop(x):
    old, new = abs(x), x * 0
    while old.sum() < 50:
        new[:] = old * 2
        old, new = new, old
    new[0] = 1
    return old, new


@compiled
def a_function_that_returns_its_argument(x):
    def bump(y, i):
        y[i] += 1
        return y

    same = x
    for i in range(len(x)):
        same = bump(same, i)
    same[0] = 0


@compiled
def only_the_first_step_writes_to_the_argument(x):
    y = x
    for i in range(len(x)):
        y[i] = 2
        y = y * 0.5
    return y


@compiled
def a_number_and_its_copy(x):
    total, changes = 0.0, 0.0
    for v in wnp.array(x):
        old = total
        total += v
        changes = changes + abs(total - old)
    return changes


@compiled
def updates_of_scalars_that_start_as_numbers(x):
    best, level = 0.0, 1.0
    for i in range(len(x)):
        total = 0.0
        for j in range(i):
            total += x[j]
        if total > best:
            best = total
        if x[i] < -1:
            continue
        if x[i] < 0:
            level = level * x[i]
        level += 1
    return best, level


@unrolled("two names")
def a_copy_of_what_may_be_a_number(x):
    a = x[1] if x[0] > 0 else 2.0
    b = a
    a += 1
    return a, b


@unrolled("two names")
def a_tensor_and_its_second_name(x):
    total, changes = 0.0, 0.0
    for v in x:
        old = total
        total += v
        changes = changes + abs(total - old)
        if v > 0:
            total = old
    return changes, old


@unrolled("two names")
def a_write_to_a_chosen_tensor(x):
    a, b = x * 1, x * 2
    chosen = a if x[0] > 0 else b
    chosen[1] = 7
    return a, b


@unrolled("two names")
def a_write_under_a_view_from_a_loop(x):
    a, best = x[:6].reshape(3, 2) * 1, x[:2] * 1
    for row in a:
        if row[0] > 0:
            best = row
    a += 1
    return best


@unrolled("two names")
def a_write_to_a_minimum(x):
    a, b = x[0], x[1]
    least = min(a, b)
    least += 1
    return a, b


# Callees


class Base:
    def scale(self, v):
        return v if v > 0 else 0.1 * v


class Derived(Base):
    __gain = 2.0

    def __call__(self, x, *, start=1):
        __total = 0.0
        for i in range(start, len(x)):
            __total = __total + self.__gain * super().scale(x[i])
        return __total


class Clipper(wg.nn.Module):
    def forward(self, v):
        return 1.0 if v > 1 else v


def logged(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args)

    return wrapper


@logged
def ramp(v, slope=3):
    if v < 0:
        return 0.0
    return v * slope


@compiled
def callees_of_all_kinds(x):
    total, model, signs = Derived()(x), wg.nn.Sequential(Clipper()), [lambda v: -1 if v < 0 else 1, lambda v: 0]
    for v in x:
        total = total + functools.partial(ramp, v)() + model(v) + signs[0](v) + wg.jit(ramp)(v) + SLOPE(v)
    return total


SLOPE = wg.grad(Base().scale.__func__, argnums=1).__get__(Base())


# Loops that only Python can run


@unrolled("needs a traced value")
def reads_the_counter(x):
    for i in range(len(x)):
        x = [wg.sin, wg.cos][i % 2](x) + len(str(i))
    return x


@unrolled("`y` may be")
def a_growing_carry(x):
    y = x[:1]
    for v in x:
        y = wg.concat([y, v[None]])
    return y


@unrolled("it changes")
def changes_python_objects(x):
    class Box:
        calls = 0

    parts, counts, seen, box = [], collections.Counter(), set(), Box()
    for v in x:
        parts.append(v)
        counts["steps"] += 1
        seen.add(len(seen))
        box.last, Box.calls = v, Box.calls + 1
    return parts, counts["steps"], len(seen), box.last, Box.calls


@unrolled("it changes the length of `parts`")
def appends_in_a_branch(x):
    parts = [x[0]]
    for v in x:
        if v > 0:
            parts.append(v)
    return sum(parts)


@unrolled("NumPy array")
def writes_to_a_numpy_array(x):
    counts = np.zeros((2, 2)).T
    for _ in x:
        counts[0, 1] += 1
    return x * counts[0, 1]


@unrolled("draws")
def draws_from_generators(x):
    first, second = np.random.Generator(np.random.PCG64(0)), random.Random(0)
    for i in range(len(x)):
        x[i] += first.normal()
    for i in range(len(x)):
        x[i] += second.random()
    third = np.random.RandomState(0)
    for i in range(len(x)):
        x[i] += third.normal()


@unrolled("`numbers`")
def advances_an_iterator(x):
    numbers = iter(range(100))
    for i in range(len(x)):
        x[i] += next(numbers)


@unrolled("`try`")
def catches_errors(x):
    total = 0.0
    for i in range(10):
        try:
            total = total + x[i]
        except IndexError:
            break
    try:
        for i in range(10):
            total = total + x[i]
    except IndexError:
        return total


@unrolled("recursive")
def recursion(x):
    def halvings(v):
        return 0 if v < 0.1 else 1 + halvings(v / 2)

    return halvings(abs(x[0]))


@unrolled("type tuple")
def breaks_from_a_tuple(x):
    for i in range(len(x)):
        for offset in (1, 2, 3):
            if x[i - offset] > 0.5:
                break
            x[i] += offset


@pytest.mark.parametrize("f", sample_cases(COMPILED, every=8), ids=lambda f: f.__name__)
def test_compiled(f):
    assert check_against_python(f) == []


@pytest.mark.parametrize("case", sample_cases(UNROLLED, every=4), ids=lambda case: case[0].__name__)
def test_unrolled(case):
    f, reason = case
    assert reason in "\n".join(check_against_python(f))
