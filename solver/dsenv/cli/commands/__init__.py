"""The commands. Each parses its options, calls the layers below, and prints."""
