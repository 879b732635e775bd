"""Plumbing that any program needs: files, text, processes, threads, file locks, schemas and progress."""
