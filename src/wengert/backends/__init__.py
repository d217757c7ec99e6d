"""The backends, which compile programs for a kind of device and run them: `cpu`, `webgpu` and `xla`."""
