"""The fleet in a browser: pages on loopback, made from what the service answers to this user."""
