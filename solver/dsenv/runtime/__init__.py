"""The code that is copied into each environment. It needs only Python 3.7, and never imports dsenv."""
