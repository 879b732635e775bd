"""Turn a stack and a request into a lock: one exact file for each conda and PyPI package."""
