"""One file for each framework. dsenv finds every file here, and makes the runs in its list RUNS."""
