"""Read facts from packages' own files: torch wheels, sdists and compilers."""
