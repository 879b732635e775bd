"""Read the user's own files (requirements.txt, environment.yml, pyproject.toml, listings) into one request."""
