"""From error output to its root cause."""
