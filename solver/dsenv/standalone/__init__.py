"""Scripts that the environment's own Python runs. They need Python 3.7 and never import dsenv."""
