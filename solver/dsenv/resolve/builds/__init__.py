"""The packages that have no wheel on their index: which are prebuilt, and how the others are built."""
