"""From a stack to one exact file for each conda and PyPI package."""
