"""Find the nearest stack without the faults, and lock a replacement on it."""
