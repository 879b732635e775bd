"""The smoke build, which proves an environment."""
