"""Look into an answer's packages, for the facts that it goes against."""
