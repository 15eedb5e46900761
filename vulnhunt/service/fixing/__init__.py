"""`vulnhunt fix`: patches for confirmed findings, each handed over only once it has passed its trials."""
