"""Conda channels, through py-rattler."""
