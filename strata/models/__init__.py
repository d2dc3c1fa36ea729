"""Private. One file per architecture."""
