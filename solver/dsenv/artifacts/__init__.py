"""Read table rows from the packages themselves: torch wheels, DeepSpeed sdists and compilers."""
