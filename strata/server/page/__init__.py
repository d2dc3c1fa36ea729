"""The page at `/`: its files, the figures that it polls, and the Markdown that it shows."""
