"""The index: what is open in each repository, from all of its runs."""
