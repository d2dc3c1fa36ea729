"""Private. The HTTP routes."""
