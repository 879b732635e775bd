"""`dsenv check`: hold a lock to its inputs, its own files, the table and a machine."""
