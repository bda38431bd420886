"""Internal: compiling, caching and launching the kernels of csrc/, on a GPU or in the emulator."""
