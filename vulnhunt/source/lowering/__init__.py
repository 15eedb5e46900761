"""Each language, cut down to one small tree that the survey and the analyst both read."""
