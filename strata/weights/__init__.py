"""Private. GGUF files: headers, shards, direct reads, download and conversion."""
