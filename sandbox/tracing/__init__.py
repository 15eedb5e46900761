"""Seeing whether a line of the target ran in a trial.

The trial gets the line's file with a *probe* written in front of the statement, on the same line. The probe travels
with the source, so it needs nothing of the interpreter's flags, the process that runs it, or the container engine.
"""
