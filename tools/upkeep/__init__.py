"""Maintainer commands: refresh the table, and run the build matrix."""
