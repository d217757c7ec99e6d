"""The XLA backend, which renders programs as StableHLO and runs them on XLA's devices. Only `pjrt` imports JAX."""
