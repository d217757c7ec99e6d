"""Input pipelines in the style of `tf.data`, and cached downloads."""

from wengert.data.dataset import Dataset
from wengert.data.download import get_file

__all__ = ["Dataset", "get_file"]
