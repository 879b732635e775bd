"""Examine an environment that is installed on this machine, without changing it."""
