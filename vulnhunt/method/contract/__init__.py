"""What an agent is told, what it may submit, and the evidence that this needs."""
