"""Read pasted logs and listings. What each error line means is in data/signatures.toml."""
