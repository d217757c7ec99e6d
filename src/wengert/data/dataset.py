"""Data sets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType

from wengert.core.shapes import as_int, as_positive_int, as_unbounded_int
from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.data import stages
from wengert.data.columns import Columns, padded, stacked
from wengert.data.csv.table import Table, Wanted
from wengert.data.iterator import DatasetIterator, drawn_seed, prepare_load_between_passes, state_between_passes
from wengert.data.stages import Stage
from wengert.data.text import Paths, as_paths, check_encoding, describe, lines_of
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Watched
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.function_form import FunctionForm
from wengert.utils.source_info import user_line


def _count(number: object, caller: str, argument: str = "count") -> int:
    if (whole := as_int(number, caller, argument)) < 0:
        raise ValueError(f"{caller}: {argument} must not be negative, but is {whole}")
    return whole


def _on_element(f: Callable[..., object], caller: str) -> Callable[[Tree], object]:
    """A tuple is spread over the parameters of `f`, unless that takes only one."""
    try:
        kinds = [
            x.kind for x in inspect.signature(require_callable(f, caller)).parameters.values() if x.default is x.empty
        ]
    except ValueError:  # a built-in without a signature
        return f
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if sum(map(kinds.count, positional)) == 1 and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return f
    return lambda element: f(*element) if isinstance(element, tuple) else f(element)


def _branch_key(f: Callable[..., object]) -> object:
    """The same for a function that a loop makes anew in each epoch, and different for different functions."""
    bound = [*f.args, *f.keywords.values()] if isinstance(f, partial) else []
    f = inspect.unwrap(f.func if isinstance(f, partial) else f)
    if type(f).__module__ == "operator":  # such as `itemgetter("x")`
        return repr(f)
    if not isinstance(f, FunctionType):
        return type(f), getattr(f, "__code__", None), getattr(f, "__name__", None)
    # A string that the function holds names a column. A number may well be the epoch.
    variables = [x for name, x in FunctionForm().attributes(f).items() if name not in f.__code__.co_names]
    return f.__code__, *[x for x in (*bound, *variables) if isinstance(x, str)]


class Dataset(Watched, Restorable):
    """A sequence of examples that can be passed over any number of times. Each method returns a new one.

    >>> data = wg.data.Dataset.from_tensor_slices((wg.arange(5), ["a", "b", "c", "d", "e"]))
    >>> [(numbers.tolist(), letters) for numbers, letters in data.skip(1).batch(3)]
    [([1, 2, 3], ['b', 'c', 'd']), ([4], ['e'])]
    """

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Dataset is not called directly; use Dataset.from_tensor_slices or another from_ method")
        self._stage = stage
        self._passes = 0

    @staticmethod
    def from_tensor_slices(data: object) -> Dataset:
        """The slices along the first axis of an array, or of a tuple or dict of arrays, as they are now.

        A list counts as an array, and may hold strings.
        """
        return Dataset(stages.Slices(Columns(data)))

    @staticmethod
    def from_generator(generate: Callable[[], Iterable[object]]) -> Dataset:
        """What `generate()` yields. It is called anew for each pass, with a random stream of its own."""
        if isinstance(generate, Iterable) and not callable(generate):
            raise TypeError("from_generator: pass the function, not its result, which could serve only one pass")
        require_callable(generate, "from_generator")
        return Dataset(stages.Generated(generate, _branch_key(generate)))

    @staticmethod
    def from_text_lines(paths: Paths, *, encoding: str | None = None) -> Dataset:
        """The lines of one file or several, without their ends. They may be gzipped, and are UTF-8 by default."""
        files, encoding = as_paths(paths, "from_text_lines"), check_encoding(encoding)
        read = lambda: (line.rstrip("\r\n") for file in files for line in lines_of(file, encoding))
        return Dataset(stages.Read(read, partial(describe, files)))

    @staticmethod
    def from_csv(
        paths: Paths,
        columns: Wanted | None = None,
        *,
        defaults: Mapping[str, object] | None = None,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        quoted: bool = True,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        """The rows of one file or several, each as a dict of Python values.

        Args:
            paths: The files, which may be gzipped.
            columns: For each wanted column `str`, `int`, `float`, `bool`, or a function of the text. Case and spaces in
                the names do not matter. By default all columns, as text.
            defaults: For some columns, what a missing value stands for: an empty cell or, outside text, one such as
                `NA`. In other columns, only text may be empty.
            names: The names of all columns, for a file without a header.
            delimiter: By default whichever of comma, semicolon, tab and bar gives the header.
            quoted: False for a file in which quotation marks are only text, as in many of tab-separated sentences.
            decimal: "." or ",". By default it follows from the numbers.
            encoding: By default UTF-8, with or without a byte order mark. Excel on Windows may write "cp1252".
        """
        files = as_paths(paths, "from_csv")
        if not isinstance(defaults, Mapping | None) or not all(isinstance(x, str | None) for x in (delimiter, decimal)):
            raise TypeError("from_csv: defaults must be a dict, and delimiter and decimal strings")
        names = None if names is None else as_list(names, "from_csv", "names", str)
        table = Table(columns, defaults or {}, names, delimiter, quoted, decimal, check_encoding(encoding))
        return Dataset(
            stages.Read(lambda: (row for file in files for row in table.rows(file)), partial(describe, files))
        )

    def __iter__(self) -> DatasetIterator:
        self._passes += 1  # which also tells a trace that it has drawn from outside
        return DatasetIterator(self._stage)

    def __len__(self) -> int:
        if self._stage.length is None:
            reason = "it is endless" if self._stage.is_endless else "it is not known before a whole pass"
            raise TypeError(f"len: this data set has no length, because {reason}")
        return self._stage.length

    def __bool__(self) -> bool:
        return self._stage.length != 0

    def __repr__(self) -> str:
        length = self._stage.length
        return f"<Dataset of {'endless' if self._stage.is_endless else 'some' if length is None else length} elements>"

    def state_dict(self) -> dict[str, Tensor]:
        """What decides the order of the passes that have yet to begin. An iterator's has its place too."""
        return state_between_passes(self._stage)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        return prepare_load_between_passes(self._stage, state, where)

    def take(self, count: int) -> Dataset:
        """At most the first `count` elements."""
        return Dataset(stages.Window(self._stage, 0, _count(count, "take")))

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements."""
        return Dataset(stages.Window(self._stage, _count(count, "skip"), None))

    def shard(self, num_shards: int, index: int, *, drop_remainder: bool | None = None) -> Dataset:
        """Every `num_shards`-th element, from `index` on.

        With `drop_remainder` all shards are equally long. That is the default in a job of several ranks, which must all
        take the same number of steps.
        """
        index, num_shards = as_int(index, "shard", "index"), as_positive_int(num_shards, "shard", "num_shards")
        if not 0 <= index < num_shards:
            raise ValueError(f"shard: index must lie from 0 to {num_shards - 1}, not {index}")
        is_in_job = job.world.size > 1
        drops = is_in_job if drop_remainder is None else bool(drop_remainder)
        return Dataset(stages.Shard(self._stage, num_shards, index, drops, user_line() if is_in_job else ""))

    def map(self, f: Callable[..., object]) -> Dataset:
        """`f` of each element. A tuple is spread over the parameters of `f`, unless that takes only one.

        What `f` draws from the random stream depends only on the pass and the element's position in it. The
        arrays and containers in its result are copied, so `f` may fill one buffer again and again.
        """
        return Dataset(stages.Map(self._stage, _on_element(f, "map"), _branch_key(f)))

    def filter(self, predicate: Callable[..., object]) -> Dataset:
        """The elements for which `predicate`, called as in `map`, is true."""
        return Dataset(stages.Filter(self._stage, _on_element(predicate, "filter"), _branch_key(predicate)))

    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, *, reshuffle_each_iteration: bool = True
    ) -> Dataset:
        """In random order: each element is drawn from the next `buffer_size`, by default from all.

        Without a `seed`, one is drawn from the random stream. Branches of the result stay paired, and the parts of a
        split by `take` and `skip`, or by `shard`, keep their elements in every pass.
        """
        if buffer_size is None and self._stage.is_endless:
            raise ValueError("shuffle: an endless data set needs a buffer_size; or shuffle before repeat")
        size = None if buffer_size is None else as_positive_int(buffer_size, "shuffle", "buffer_size")
        number = drawn_seed() if seed is None else as_unbounded_int(seed, "shuffle", "seed")
        return Dataset(stages.Shuffle(self._stage, size, number % 2**63, bool(reshuffle_each_iteration)))

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Runs of elements, stacked. Numbers become tensors, and strings lists. The last batch may be smaller."""
        size, columns = as_positive_int(batch_size, "batch", "batch_size"), self._stage.columns
        join = stacked if columns is None else columns.rows
        return Dataset(stages.Batch(self._stage, size, drop_remainder, join, by_number=columns is not None))

    def padded_batch(
        self, batch_size: int, *, padding_values: object = 0, pad_to_multiple: object = 1, drop_remainder: bool = False
    ) -> Dataset:
        """Like `batch`, with arrays padded at the end of each axis to the largest in their batch.

        Args:
            batch_size: The number of elements.
            padding_values: One number, or a tree like the elements.
            pad_to_multiple: Round sizes up to a multiple of this, so that few shapes compile. It applies to the axes
                that vary in the batch, so a label of fixed size keeps it; and to the first axis of an element's only
                array. A tree like the elements applies to the first axis of each array.
            drop_remainder: Leave out a smaller last batch.
        """
        size = as_positive_int(batch_size, "padded_batch", "batch_size")
        join = partial(padded, padding_values=padding_values, multiples=pad_to_multiple)
        return Dataset(stages.Batch(self._stage, size, drop_remainder, join))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes in a row, by default without end."""
        return Dataset(stages.Repeat(self._stage, None if count is None else _count(count, "repeat")))

    def cache(self) -> Dataset:
        """Keeps the elements of the first whole pass in memory, in its order, for all later ones."""
        if self._stage.is_endless:
            raise ValueError("cache: the data set is endless; cache before repeat")
        return Dataset(stages.Cache(self._stage))

    def prefetch(self, buffer_size: int = 2) -> Dataset:
        """Computes up to `buffer_size` elements ahead, in a thread. What that raises reaches the loop."""
        return Dataset(stages.Prefetch(self._stage, as_positive_int(buffer_size, "prefetch", "buffer_size")))
