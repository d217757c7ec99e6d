"""Programs as StableHLO, and XLA's devices to run it. Only `pjrt` imports JAX."""
