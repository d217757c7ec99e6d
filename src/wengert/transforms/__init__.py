"""The transforms: each a level that interprets ops, on values only."""
