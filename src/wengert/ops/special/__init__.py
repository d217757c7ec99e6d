"""Special functions, by family. Each is one scalar expression, which is both evaluated with NumPy and compiled."""
