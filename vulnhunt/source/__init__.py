"""The snapshot of a target, and the survey of it."""
