"""A lock and all its files in one archive, for machines that have no network."""
