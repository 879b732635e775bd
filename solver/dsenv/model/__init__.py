"""The values that every stage shares: machines, targets, requests and findings."""
