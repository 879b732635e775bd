"""The proof of an environment."""
