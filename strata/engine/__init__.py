"""Private. The scheduler and the supervisor behind `strata.Engine`."""
