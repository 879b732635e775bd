"""What a new solve keeps of a previous lock."""
