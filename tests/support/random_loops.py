"""Random Python functions with nested loops, branches and writes, which run on NumPy's arrays and on tensors alike."""

import linecache
import random
import warnings

import numpy as np

import wengert as wg

MATRICES, VECTORS, SCALARS = ("a", "u"), ("b", "v", "w"), ("s", "t")
MAX_DEPTH = 3
STEPS = 1e-6, 2e-6  # For finite differences.


class SourceWriter:
    """Writes the body of `f(xp, a, b, order)`, where `a` is n by n, `b` has length n, and `order` holds n indices.

    Every value that is written passes through `tanh` or `sin` or is scaled down, so no value overflows.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = []  # The integer variables in scope. Each lies from 0 to n - 1.
        self.name_count = 0

    def choose(self, *options):
        """Call one of the functions, and return its result."""
        return self.rng.choice(options)()

    def pick(self, options):
        return self.rng.choice(options)

    def new_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def position(self):
        """Return an index that is not negative."""
        if not self.counters or self.rng.random() < 0.1:
            return self.pick(["0", "1", "2"])
        i = self.pick(self.counters)
        return self.pick([i, i, i, f"(n - 1 - {i})", f"order[{i}]", f"({i} // 2)", f"(({i} + 1) % n)"])

    def index(self):
        return self.pick([self.position(), self.position(), f"{self.position()} - 1"])

    def part(self):
        """Return a function that gives the text of a slice. All its slices have the same length."""
        i = self.position()
        return self.pick(
            [
                lambda: ":",
                lambda: self.pick(["1:", ":-1"]),
                lambda: self.pick(["1:-1", "2:", ":-2"]),
                lambda: f":{i}",
                lambda: f"{i}:",
                lambda: f"{i} + 1:",
                lambda: f"{i}:{i} + 2",
                lambda: "::2",
            ]
        )

    def element(self):
        matrix, i, j = self.pick(MATRICES), self.index(), self.index()
        vector_element = f"{self.pick(VECTORS)}[{i}]"
        return self.pick(
            [vector_element] * 3 + [f"{matrix}[{i}, {j}]"] * 2 + [f"{matrix}[{i}][{j}]", f"{matrix}.T[{i}, {j}]"]
        )

    def window(self, part):
        matrix, i = self.pick(MATRICES), self.index()
        return self.pick([f"{self.pick(VECTORS)}[{part()}]", f"{matrix}[{i}, {part()}]", f"{matrix}[{part()}, {i}]"])

    def scalar(self, depth=2):
        if not depth:
            return self.choose(self.element, self.element, lambda: self.pick(SCALARS))
        x, y, part = self.scalar(depth - 1), self.scalar(depth - 1), self.part()
        return self.choose(
            lambda: f"({x} * {y})",
            lambda: f"({x} {self.pick('+-')} {y})",
            lambda: f"({x} / (2 + {y} ** 2))",
            lambda: f"xp.{self.pick(['sin', 'cos', 'tanh'])}({x})",
            lambda: f"{self.pick(['min', 'max'])}({x}, {y} + 0.01)",
            lambda: f"({x} if {self.condition(0)} else {y})",
            lambda: f"(0.1 * {self.position()} + {x})",
            lambda: f"({self.window(part)} @ {self.window(part)})",
            lambda: f"{self.vector(part, 1)}.sum()",
            lambda: f"({self.pick(VECTORS)}[order[{part()}]] * {x}).sum()",
            lambda: x,
        )

    def vector(self, part, depth=2):
        if not depth:
            return self.window(part)
        x, y = self.vector(part, depth - 1), self.vector(part, depth - 1)
        return self.choose(
            lambda: f"({x} * {y})",
            lambda: f"({x} - {self.scalar(0)} * {y})",
            lambda: f"xp.sin({x})",
            lambda: f"({x})[::-1]",
            lambda: f"xp.where({x} > 0.05, {x}, {y} ** 2)",
            lambda: x,
        )

    def condition(self, depth=1):
        return self.choose(
            lambda: f"{self.scalar(0)} {self.pick('<>')} {self.pick([-0.21, 0.03, 0.37])}",
            lambda: f"{self.position()} {self.pick(['<', '==', '>=', '!='])} {self.position()}",
            *[lambda: f"({self.condition(0)} {self.pick(['and', 'or', 'and not'])} {self.condition(0)})"] * depth,
        )

    def simple_statement(self):
        part, whole = self.part(), lambda: ":"
        vector, snapshot = self.pick(VECTORS), self.new_name("old")
        return self.choose(
            lambda: [f"{self.pick(SCALARS)} = xp.tanh({self.scalar()})"],
            lambda: [f"{self.pick(SCALARS)} += 0.1 * xp.sin({self.scalar()})"],
            lambda: [f"{self.element()} = xp.sin({self.scalar()})"],
            lambda: [f"{self.element()} {self.pick(['+=', '-=', '*='])} 0.5 * xp.cos({self.scalar()})"],
            lambda: [f"{self.element()} = 0.25 * ({self.element()} + {self.element()})"],
            lambda: [f"{self.window(part)} = xp.tanh({self.vector(part)})"],
            lambda: [f"{self.window(part)} {self.pick(['+=', '*='])} 0.3 * xp.cos({self.vector(part)})"],
            lambda: self.choose(
                lambda: [f"{vector} = xp.tanh({self.vector(whole)})"],
                lambda: [f"{vector} = xp.sin({self.pick(MATRICES)} @ {self.pick(VECTORS)})"],
                lambda: ["v, w = w, v"],
                lambda: [f"{vector}[order] = xp.cos({self.vector(whole)})"],
                lambda: [
                    f"{snapshot} = {self.window(whole)}{self.pick(['', ' * 1'])}",  # A view sees the next write.
                    f"{self.element()} = xp.sin({self.scalar(1)})",
                    f"s += 0.1 * xp.sin({snapshot} @ {self.window(whole)})",
                ],
            ),
        )

    def loop(self, depth):
        i, bound = self.new_name("i"), self.position()
        if self.rng.random() < 0.2:
            # The counter advances first, so that `continue` cannot skip it.
            header = [f"{i} = 0", f"while {i} < n - 1 and ({i} < 1 or {self.condition()}):", f"    {i} += 1"]
        else:
            bounds = ["n", "1, n", "1, n - 1", "n - 1, -1, -1", "0, n, 2", bound, f"{bound}, n", f"{bound}, 0, -1", "3"]
            header = [f"for {i} in range({self.pick(bounds)}):"]
        self.counters.append(i)
        body = self.block(depth + 1)
        self.counters.pop()
        return header + body + (["else:", *indented(self.simple_statement())] if self.rng.random() < 0.1 else [])

    def branch(self, depth):
        lines = [f"if {self.condition()}:", *self.block(depth + 1)]
        if self.counters and self.rng.random() < 0.3:
            return [*lines, "    " + self.pick(["break", "continue", "continue", "break", "return s * v[0] + u[1, 1]"])]
        return lines + (["else:", *self.block(depth + 1)] if self.rng.random() < 0.5 else [])

    def block(self, depth):
        lines = []
        for _ in range(self.rng.randint(1, 3 if depth < 2 else 2)):
            compound = [lambda: self.loop(depth), lambda: self.branch(depth)] if depth < MAX_DEPTH else []
            lines += self.choose(self.simple_statement, self.simple_statement, self.simple_statement, *compound)
        return indented(lines)


def indented(lines):
    return [f"    {line}" for line in lines]


def random_loop_program(seed):
    """Return the source of a function `f(xp, a, b, order)` with a scalar result, the function, and its three arrays."""
    writer = SourceWriter(seed)
    body = [
        "n = len(b)",
        "a, b, u, v, w = a * 1, b * 1, xp.sin(a.T), xp.cos(b), xp.zeros_like(b)",
        f"s, t = b[0] * 0.5, {writer.pick(['0.5', 'a[0, 1] * 1'])}",
        *writer.loop(0),
        *(writer.loop(1) if seed % 3 == 0 else []),
        "return s + t * t + xp.sin(u * a).sum() + v @ xp.cos(w) + (b * b)[1:].sum()",
    ]
    lines = [f"{line}\n" for line in ["def f(xp, a, b, order):", *indented(body)]]
    source, filename, namespace = "".join(lines), f"<random loops {seed}>", {"__name__": "random_loop_program"}
    linecache.cache[filename] = (len(source), None, lines, filename)
    exec(compile(source, filename, "exec"), namespace)
    rng = np.random.default_rng(seed)
    n = rng.choice([4, 5, 9, 19], p=[0.3, 0.4, 0.2, 0.1])
    return source, namespace["f"], (rng.uniform(-1, 1, (n, n)), rng.uniform(-1, 1, n), rng.integers(0, n, n))


def check_loop_program(seed):
    """Assert that a random program, compiled, matches plain Python on NumPy's arrays, and so do its derivatives.

    All programs are differentiated in reverse mode. Every eighth also takes one of the other transforms in turn.

    Returns:
        Whether the program's loops were staged, and none of them was unrolled.
    """
    source, f, (a, b, order) = random_loop_program(seed)
    rng = np.random.default_rng(seed)
    da, db = rng.standard_normal(a.shape), rng.standard_normal(b.shape)
    converted = wg.autograph(f)
    g = lambda a, b: converted(wg, a, b, wg.asarray(order))

    def check(found, expected, tolerance):
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=f"seed {seed}:\n{source}")

    def slope(function):
        """Take the central difference along `da` and `db`. Its error is estimated from a step that is twice as long."""
        near, far = ((function(a + h * da, b + h * db) - function(a - h * da, b - h * db)) / (2 * h) for h in STEPS)
        return near, 1e-6 + 10 * np.max(abs(far - near))

    with wg.default_dtype(wg.float64), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Unrolling warns.
        args, both = (wg.asarray(a), wg.asarray(b)), wg.jit(wg.value_and_grad(g, (0, 1)))
        value, (grad_a, grad_b) = both(*args)
        check(value, f(np, a, b, order), 1e-9)
        directional = (grad_a * da).sum() + (grad_b * db).sum()
        check(directional, *slope(lambda a, b: f(np, a, b, order)))
        if seed % 32 == 0:
            check(wg.jit(lambda *args: wg.jvp(g, args, (da, db))[1])(*args), directional, 1e-8)
        elif seed % 32 == 8:
            gradients = wg.jit(wg.vmap(wg.grad(g)))(wg.stack([args[0], -args[0]]), wg.stack([args[1], args[1] / 2]))
            check(gradients, [grad_a, both(-args[0], args[1] / 2)[1][0]], 1e-8)
        elif seed % 16 == 4:
            along = lambda a, b: (wg.grad(g)(a, b) * da).sum()
            if seed % 32 == 4:
                second = wg.jit(lambda *args: wg.jvp(along, args, (da, db))[1])(*args)
            else:
                second = sum(
                    (x * d).sum() for x, d in zip(wg.jit(wg.grad(along, (0, 1)))(*args), (da, db), strict=True)
                )
            check(second, *slope(lambda a, b: float((both(wg.asarray(a), wg.asarray(b))[1][0] * da).sum())))
    return "unrolled" not in both.explain()
