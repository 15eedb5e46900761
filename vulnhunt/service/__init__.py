"""Configuration, the running set of actors, the daemon and its client."""
