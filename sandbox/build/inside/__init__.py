"""Scripts that a build runs in the sandbox. They use only the standard library of Python 3.6."""
