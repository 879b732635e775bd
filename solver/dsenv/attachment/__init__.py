"""Give an environment that dsenv did not make a toolchain that fits it, and take that away again."""
