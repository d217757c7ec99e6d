"""The public functions: those on arrays, and the transforms over cells."""
