"""The flow engine: each language is lowered to one small tree, and one interpreter follows input through it."""
