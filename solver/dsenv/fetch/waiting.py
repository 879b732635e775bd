"""How long dsenv waits for the network."""

from __future__ import annotations

from dsenv.util.variables import number_in


def timeout() -> float:
    """Return for how many seconds a server may stay silent."""
    return number_in("DSENV_HTTP_TIMEOUT", 120, "seconds", least=0.1)


def backoff() -> float:
    """Return the seconds to wait before the first retry. Each further one waits twice as long."""
    return number_in("DSENV_HTTP_BACKOFF", 0.5, "seconds")
