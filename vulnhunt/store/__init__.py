"""What is kept in the state folder: the database, run folders and snapshots."""
