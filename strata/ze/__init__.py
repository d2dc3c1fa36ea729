"""Private. Level Zero: generated bindings, and queues, lists, fences and events under asyncio."""
