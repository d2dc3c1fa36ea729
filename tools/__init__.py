"""Scripts for developing Strata. None is installed."""
