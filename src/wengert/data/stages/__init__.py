"""The sources and transformations that a dataset is a chain of. `base.py` explains how they work together."""
