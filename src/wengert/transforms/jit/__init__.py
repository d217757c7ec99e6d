"""`jit`: tracing a function, guarding what the trace assumed, and caching the compiled program."""
