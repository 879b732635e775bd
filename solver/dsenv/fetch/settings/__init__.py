"""Work out the site from the flags, the project, and the user's settings for conda, pip and uv."""
