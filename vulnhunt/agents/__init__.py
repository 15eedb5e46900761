"""What an agent is handed: its tools, its prompt, and the loop that drives a model."""
