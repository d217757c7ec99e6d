"""The `Dataset` class. Its methods check their arguments and build the stages in `stages/`, which do the work.

A *stage* is a source or one transformation. A dataset holds the last stage of a chain, and each stage reads from the
stage before it. A *rank* is one process of a distributed job.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from wengert.core.shapes import as_int, as_positive_int, as_unbounded_int
from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.data.branches import function_key
from wengert.data.collate import pad_and_stack, stack_elements
from wengert.data.columns import Columns
from wengert.data.csv.table import ColumnTypes, CsvReader
from wengert.data.iterator import DatasetIterator, dataset_state, draw_seed, prepare_dataset_load
from wengert.data.stages.base import Stage
from wengert.data.stages.batch import BatchStage
from wengert.data.stages.cache import CacheStage
from wengert.data.stages.functions import FilterStage, MapStage
from wengert.data.stages.prefetch import PrefetchStage
from wengert.data.stages.repeat import RepeatStage
from wengert.data.stages.selection import ShardStage, SliceStage
from wengert.data.stages.shuffle import ShuffleStage
from wengert.data.stages.sources import ArraySource, FileSource, GeneratorSource
from wengert.data.text import Paths, as_encoding, as_paths, read_lines
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.bindings import Guarded
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.habit_hooks import explains_arguments, explains_foreign_attributes
from wengert.utils.source_info import user_line


def _as_count(x: object, caller: str) -> int:
    count = as_int(x, caller, "count")
    if count < 0:
        raise ValueError(f"{caller}: count must not be negative, but is {count}")
    return count


def _as_element_function(f: Callable[..., object], caller: str) -> Callable[[Tree], object]:
    """Wrap `f` so that a tuple is unpacked into its arguments, unless `f` requires exactly one argument."""
    require_callable(f, caller)
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return f
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    positional_count = sum(x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in required)
    has_varargs = any(x.kind is x.VAR_POSITIONAL for x in required)
    if positional_count == 1 and not has_varargs:
        return f
    return lambda element: f(*element) if isinstance(element, tuple) else f(element)


@explains_foreign_attributes
class Dataset(Guarded, Restorable):
    """A sequence of elements that can be iterated over any number of times, like a `tf.data.Dataset`.

    Create a dataset with one of the `from_` methods. Each transformation, such as `map` or `batch`, returns a new
    dataset. One pass over a dataset is an epoch. `len(dataset)` works if the length is known without reading the data.

    >>> data = wg.data.Dataset.from_tensor_slices((wg.arange(5), ["a", "b", "c", "d", "e"]))
    >>> [(numbers.tolist(), letters) for numbers, letters in data.skip(1).batch(3)]
    [([1, 2, 3], ['b', 'c', 'd']), ([4], ['e'])]
    """

    @explains_arguments
    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Dataset is not called directly; use Dataset.from_tensor_slices or another from_ method")
        self._stage = stage
        self._iterators_created = 0

    @staticmethod
    def from_tensor_slices(data: object) -> Dataset:
        """Create a dataset of the slices of `data` along its first axis.

        Args:
            data: An array, or a tuple or dict of arrays whose first axes have the same size. The elements have the same
                structure. A list counts as one array, and may hold strings. Later writes to `data` have no effect.

        >>> data = wg.data.Dataset.from_tensor_slices({"x": wg.ones((2, 3)), "name": ["a", "b"]})
        >>> [(element["x"].shape, element["name"]) for element in data]
        [((3,), 'a'), ((3,), 'b')]
        """
        return Dataset(ArraySource(Columns(data)))

    @staticmethod
    @explains_arguments
    def from_generator(generate: Callable[[], Iterable[object]]) -> Dataset:
        """Create a dataset of the elements that `generate()` yields.

        Args:
            generate: A function without arguments that returns an iterable. It is called once in each epoch, and has
                its own `wg.random` stream. The arrays and containers that it yields are copied, so it may reuse them.

        >>> list(wg.data.Dataset.from_generator(lambda: (n * n for n in range(4))))
        [0, 1, 4, 9]
        """
        if isinstance(generate, Iterable) and not callable(generate):
            raise TypeError("from_generator: pass the function, not its result, which could serve only one pass")
        require_callable(generate, "from_generator")
        return Dataset(GeneratorSource(generate, function_key(generate)))

    @staticmethod
    def from_text_lines(paths: Paths, *, encoding: str | None = None) -> Dataset:
        r"""Create a dataset of the lines of text files, as strings without their line endings.

        Args:
            paths: One path or several. The files may be gzipped, and are read again in each epoch.
            encoding: The files' encoding. The default is UTF-8.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "trees.txt")
        ...     _ = path.write_text("oak\nelm\n")
        ...     list(wg.data.Dataset.from_text_lines(path))
        ['oak', 'elm']
        """
        files = as_paths(paths, "from_text_lines")
        encoding_name = as_encoding(encoding)

        def read(file: Path) -> Iterator[str]:
            return (line.rstrip("\r\n") for line in read_lines(file, encoding_name))

        return Dataset(FileSource(files, read))

    @staticmethod
    def from_csv(
        paths: Paths,
        columns: ColumnTypes | None = None,
        *,
        defaults: Mapping[str, object] | None = None,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        quoted: bool = True,
        decimal: str | None = None,
        encoding: str | None = None,
    ) -> Dataset:
        r"""Create a dataset of the rows of CSV files. Each element is a dict of Python values.

        Args:
            paths: One path or several. The files may be gzipped, and are read again in each epoch.
            columns: Maps the name of each column to read to `str`, `int`, `float`, `bool`, or a function that converts
                the text. Case, spaces and underscores in names are ignored. By default, all columns are read as `str`.
            defaults: Maps column names to the values that replace missing fields. A field is missing if it is empty or,
                in a column that is not `str`, if it is a marker such as `NA`. A missing field without a default is an
                error, except in a `str` column.
            names: The names of all columns, for a file that has no header.
            delimiter: The character between fields. By default it is detected: a comma, semicolon, tab or vertical bar.
            quoted: Whether fields may be enclosed in double quotes. Pass False if quotes are ordinary text, as they are
                in many files of tab-separated sentences.
            decimal: The decimal mark, "." or ",". By default it is inferred from the numbers.
            encoding: The default is UTF-8, with or without a byte order mark. Excel on Windows may write "cp1252".

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "trees.csv")
        ...     _ = path.write_text("name,height\noak,21.5\nelm,NA\n")
        ...     list(wg.data.Dataset.from_csv(path, {"name": str, "height": float}, defaults={"height": 0.0}))
        [{'name': 'oak', 'height': 21.5}, {'name': 'elm', 'height': 0.0}]
        """
        files = as_paths(paths, "from_csv")
        if not isinstance(defaults, Mapping | None) or not all(isinstance(x, str | None) for x in (delimiter, decimal)):
            raise TypeError("from_csv: defaults must be a dict, and delimiter and decimal strings")
        names = None if names is None else as_list(names, "from_csv", "names", str)
        reader = CsvReader(columns, defaults or {}, names, delimiter, quoted, decimal, as_encoding(encoding))
        return Dataset(FileSource(files, reader.read))

    def __iter__(self) -> DatasetIterator:
        # A trace that iterates over the dataset has its elements as constants. `jit` does not cache a trace that
        # changes an attribute, so this counter keeps such a trace from being reused.
        self._iterators_created += 1
        return DatasetIterator(self._stage)

    def __len__(self) -> int:
        if self._stage.length is None:
            reason = "it is endless" if self._stage.is_endless else "it is not known before a whole pass"
            raise TypeError(f"len: this dataset has no length, because {reason}")
        return self._stage.length

    def __bool__(self) -> bool:
        return self._stage.length != 0

    def __repr__(self) -> str:
        if self._stage.is_endless:
            return "<Dataset of endless elements>"
        return f"<Dataset of {'some' if self._stage.length is None else self._stage.length} elements>"

    def state_dict(self) -> dict[str, Tensor]:
        """Return the seeds and counters that decide the order of future epochs.

        To resume in the middle of an epoch, save the state of the iterator instead.
        """
        return dataset_state(self._stage)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Check `state`, and return the functions that restore it. `where` starts any error message."""
        return prepare_dataset_load(self._stage, state, where)

    def take(self, count: int) -> Dataset:
        """Return a dataset of the first `count` elements, or of all elements if there are fewer.

        After `shuffle`, a `take` and a `skip` make a split whose parts keep their elements in every epoch.

        >>> shuffled = wg.data.Dataset.from_tensor_slices(range(10)).shuffle(seed=0)
        >>> train, test = shuffled.take(8), shuffled.skip(8)
        >>> len({x.item() for x in train.repeat(5)}), len({x.item() for x in test.repeat(5)})
        (8, 2)
        """
        return Dataset(SliceStage(self._stage, 0, _as_count(count, "take")))

    def skip(self, count: int) -> Dataset:
        """Return a dataset without the first `count` elements. See `take` for an example."""
        return Dataset(SliceStage(self._stage, _as_count(count, "skip"), None))

    def shard(self, num_shards: int, index: int, *, drop_remainder: bool | None = None) -> Dataset:
        """Return a dataset of every `num_shards`-th element, starting with element `index`.

        Args:
            num_shards: The number of shards, which is usually the number of ranks.
            index: The shard to keep, from 0 to `num_shards - 1`.
            drop_remainder: Whether to drop the last few elements, so that all shards are equally long. The default is
                True in a job of several ranks, because all ranks must take the same number of steps.

        >>> [x.item() for x in wg.data.Dataset.from_tensor_slices(range(7)).shard(3, 1)]
        [1, 4]
        """
        index = as_int(index, "shard", "index")
        num_shards = as_positive_int(num_shards, "shard", "num_shards")
        if not 0 <= index < num_shards:
            raise ValueError(f"shard: index must lie from 0 to {num_shards - 1}, not {index}")
        has_several_ranks = job.world.size > 1
        drop_remainder = has_several_ranks if drop_remainder is None else bool(drop_remainder)
        # The ranks identify this shard by the caller's source line, when they compare the order of their data.
        location = user_line() if has_several_ranks else ""
        return Dataset(ShardStage(self._stage, num_shards, index, drop_remainder, location))

    @explains_arguments
    def map(self, f: Callable[..., object]) -> Dataset:
        """Return a dataset of the results of `f` on each element.

        Args:
            f: An ordinary Python function. A tuple element is passed as `f(*element)`, unless `f` takes one argument.
                The function's draws from `wg.random` depend only on the epoch and the element's position. The arrays
                and containers in its result are copied, so it may reuse a buffer.

        >>> pairs = wg.data.Dataset.from_tensor_slices(([1, 2], [10, 20]))
        >>> [total.item() for total in pairs.map(lambda x, y: x + y)]
        [11, 22]
        """
        return Dataset(MapStage(self._stage, _as_element_function(f, "map"), function_key(f)))

    def filter(self, predicate: Callable[..., object]) -> Dataset:
        """Return a dataset of the elements for which `predicate` is true. `predicate` is called like `f` in `map`.

        >>> [x.item() for x in wg.data.Dataset.from_tensor_slices(range(5)).filter(lambda x: x % 2 == 0)]
        [0, 2, 4]
        """
        return Dataset(FilterStage(self._stage, _as_element_function(predicate, "filter"), function_key(predicate)))

    @explains_arguments
    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, *, reshuffle_each_iteration: bool = True
    ) -> Dataset:
        """Return a dataset of the same elements in random order.

        Datasets that derive from the result get the same order when they are read together, as by `zip`. If the result
        is split by `take` and `skip`, or by `shard`, each part keeps its elements in every epoch.

        Args:
            buffer_size: Each element is drawn from a buffer of this many elements. By default the buffer holds all.
            seed: The seed of the orders. By default it is drawn from the global random stream.
            reshuffle_each_iteration: Whether each epoch has a new order.

        >>> shuffled = wg.data.Dataset.from_tensor_slices(range(5)).shuffle(seed=0)
        >>> sorted(x.item() for x in shuffled)
        [0, 1, 2, 3, 4]
        """
        if buffer_size is not None:
            buffer_size = as_positive_int(buffer_size, "shuffle", "buffer_size")
        elif self._stage.is_endless:
            raise ValueError("shuffle: an endless dataset needs a buffer_size; or shuffle before repeat")
        seed = draw_seed() if seed is None else as_unbounded_int(seed, "shuffle", "seed")
        return Dataset(ShuffleStage(self._stage, buffer_size, seed % 2**63, bool(reshuffle_each_iteration)))

    @explains_arguments
    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Return a dataset of batches of consecutive elements.

        A batch has the structure of an element. Arrays and numbers are stacked into tensors along a new first axis, and
        other values, such as strings, are collected in lists.

        Args:
            batch_size: The number of elements in a batch.
            drop_remainder: Whether to drop the last batch if it is smaller.

        >>> [batch.shape for batch in wg.data.Dataset.from_tensor_slices(wg.ones((5, 3))).batch(2)]
        [(2, 3), (2, 3), (1, 3)]
        """
        batch_size = as_positive_int(batch_size, "batch", "batch_size")
        columns = self._stage.columns  # The arrays in memory, if the elements are still rows of them.
        if columns is None:
            return Dataset(BatchStage(self._stage, batch_size, drop_remainder, stack_elements))
        return Dataset(BatchStage(self._stage, batch_size, drop_remainder, columns.rows, collates_indices=True))

    @explains_arguments
    def padded_batch(
        self, batch_size: int, *, padding_values: object = 0, pad_to_multiple: object = 1, drop_remainder: bool = False
    ) -> Dataset:
        """Return a dataset of batches, with each array padded at the end of each axis to the largest size in its batch.

        Args:
            batch_size: The number of elements in a batch.
            padding_values: The value to pad with: one number, or a tree with the structure of an element.
            pad_to_multiple: Padded sizes are rounded up to a multiple of this, so that a GPU sees few shapes. It is one
                number, or a tree with the structure of an element, and applies to the axes whose size varies within the
                batch. If no size of an array varies, the array's first axis is rounded up only if you pass a tree, or
                if the element has no other array. So a label of fixed size keeps its size.
            drop_remainder: Whether to drop the last batch if it is smaller.

        >>> sequences = wg.data.Dataset.from_generator(lambda: [[1], [2, 3, 4]])
        >>> [batch.tolist() for batch in sequences.padded_batch(2, pad_to_multiple=4)]
        [[[1, 0, 0, 0], [2, 3, 4, 0]]]
        """
        batch_size = as_positive_int(batch_size, "padded_batch", "batch_size")
        collate = partial(pad_and_stack, padding_values=padding_values, pad_to_multiple=pad_to_multiple)
        return Dataset(BatchStage(self._stage, batch_size, drop_remainder, collate))

    def repeat(self, count: int | None = None) -> Dataset:
        """Return a dataset of `count` epochs of this dataset in a row. By default it repeats forever.

        >>> [x.item() for x in wg.data.Dataset.from_tensor_slices([1, 2]).repeat().take(5)]
        [1, 2, 1, 2, 1]
        """
        return Dataset(RepeatStage(self._stage, None if count is None else _as_count(count, "repeat")))

    def cache(self) -> Dataset:
        """Return a dataset that stores its first complete epoch in memory, and replays it in all later epochs.

        The stored epoch includes its order and its random draws, so put `shuffle` and augmentation after `cache`.
        """
        if self._stage.is_endless:
            raise ValueError("cache: the dataset is endless; cache before repeat")
        return Dataset(CacheStage(self._stage))

    def prefetch(self, buffer_size: int = 2) -> Dataset:
        """Return a dataset that computes up to `buffer_size` elements ahead in a background thread.

        An exception in that thread is raised again in the loop that reads the dataset.
        """
        return Dataset(PrefetchStage(self._stage, as_positive_int(buffer_size, "prefetch", "buffer_size")))
