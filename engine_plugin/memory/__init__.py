"""The CUDA driver, and the device memory that ranks share through it."""
