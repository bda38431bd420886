"""Plan files, the tuner, and the GPU timer that the benchmarks use too."""
