"""The engine, on bubblewrap: no daemon, and no privileges."""
