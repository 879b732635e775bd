"""Read a project's own code and its authors' notes. None of it is run."""
