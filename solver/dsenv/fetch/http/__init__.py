"""HTTP, and the logins that it may need."""
