"""Turns a program into a plan of fused kernels, for any backend. `pipeline.py` lists the passes in order."""
