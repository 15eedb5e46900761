"""Finding the way to start an application in the sandbox."""
