"""`dsenv doctor`: examine a paste or a live environment, and find the nearest stack that works."""
