"""The checks of the user's packages: imports, and a training run for each framework in frameworks/.

A copy of this folder runs on the environment's Python, so it needs only Python 3.7 and imports nothing else of dsenv.
dsenv imports it too, so torch and the frameworks are imported only inside functions.
"""
