"""From a surveyed target to units, and from units to hunters."""
