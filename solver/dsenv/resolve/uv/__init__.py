"""Run uv, and read the indexes that it resolves from."""
