"""The lock: its model, its text, and what reviewers ask of it."""
