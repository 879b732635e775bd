"""Get things from outside: a site's settings, HTTP, uv, py-rattler, git, and the cache that keeps the results."""
