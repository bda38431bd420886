"""Compiling, caching and launching kernels, and the structs that the host shares with csrc/."""
