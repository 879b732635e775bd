"""Build the packages that have no wheel, and keep what was built."""
