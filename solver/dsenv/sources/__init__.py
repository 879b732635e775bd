"""Where packages come from: site settings, HTTP, indexes, channels and the file store."""
