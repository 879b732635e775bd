"""Really create public projects' environments, and write the docs' table of outcomes."""
