"""Point an environment's builds at its CUDA toolkit."""
