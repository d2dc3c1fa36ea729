"""Private. The `strata-serve` and `strata` commands."""
