"""What a lock is for: machine profiles, detected or named."""
