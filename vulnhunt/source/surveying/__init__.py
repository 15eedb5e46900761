"""The survey: symbols, entry points and secrets. All but `whole` runs in worker processes."""
