"""The files that users already have, read into one request."""
