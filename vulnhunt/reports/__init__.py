"""Run folders: rendering, reading and checking them."""
