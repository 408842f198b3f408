"""XLA-specific code: compilation, fusion, devices, threads, linear algebra and random numbers."""
