"""Turn a lock into an environment on disk."""
