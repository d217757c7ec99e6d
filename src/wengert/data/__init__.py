"""Input pipelines in the style of `tf.data`, and cached downloads."""

from wengert.data.dataset import Dataset
from wengert.data.download import get_file
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

__all__ = ["Dataset", "get_file"]

_explain_missing_names(__name__)
