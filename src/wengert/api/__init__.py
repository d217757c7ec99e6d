"""Holds the import paths that stored pickles contain. No code imports this package."""
