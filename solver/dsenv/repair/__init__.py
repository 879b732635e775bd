"""`dsenv fix`: search the unpinned packages' releases for the smallest change that makes a failing proof pass."""
