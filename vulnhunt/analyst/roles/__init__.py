"""How the analyst fills each role of an audit."""
