"""Edit the user's files in memory, with their comments and order kept."""
