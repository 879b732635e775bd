"""The generations of an environment, and the switch from one to the next."""
