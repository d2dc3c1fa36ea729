"""Private. Which experts sit on the device, and the tasks that bring them there."""
