"""Feature networks, and pure functions of their features."""
