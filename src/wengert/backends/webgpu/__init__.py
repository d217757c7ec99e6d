"""Any GPU, through WebGPU."""
