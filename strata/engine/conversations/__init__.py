"""Conversations on disk: their files, their folder, and their ways to and from the prefix cache."""
