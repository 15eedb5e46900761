"""`sandbox build`: a toolchain that holds a target's dependencies. No code of the target or of a package is run."""
