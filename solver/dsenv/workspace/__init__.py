"""A project from day to day: its manifest, files, lock and environment, kept in step."""
