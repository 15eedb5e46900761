"""The built-in analyst: an agent that needs no model."""
