"""The WebGPU backend, which renders the kernel IR as WGSL compute shaders and runs them on any GPU."""
