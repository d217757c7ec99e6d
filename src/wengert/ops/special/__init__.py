"""Special functions, by family. Most are one scalar expression, which is both evaluated with NumPy and compiled."""
