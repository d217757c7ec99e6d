"""Helpers that know nothing of arrays: source locations, locks, files, interrupts and Python introspection."""
