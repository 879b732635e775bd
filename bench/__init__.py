"""`make bench`: dsenv beside pixi, conda-lock and the by-hand recipe, on one stack and in one run."""
