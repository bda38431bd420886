"""Internal: the strategies, the plan that picks one, and the tuner that writes the plan."""
