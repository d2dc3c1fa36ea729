"""Private. The bridge's Level Zero functions, grouped by the objects that they work on."""
