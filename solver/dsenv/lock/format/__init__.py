"""The text of a lock."""
