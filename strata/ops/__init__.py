"""Private. The kernel catalogue, launch geometry and the operations that models are written in."""
