"""A `state_dict()` that was pickled in format 1 names its class by this path."""

from wengert.tensors.restorable import Snapshot

__all__ = ["Snapshot"]
