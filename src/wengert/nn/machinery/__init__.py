"""The internals of `Module`: finding a module's weights, flattening it as a tree, copying it, and building it lazily.

This package uses the library's internals. The layers, activations and losses beside it use only tensor functions.
"""
