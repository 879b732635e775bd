"""`dsenv doctor`: name the root cause of a failure, from a log (logs/) or a live environment (live/)."""
