"""What is known of a target: its files, symbols and lines, and the identity of a defect in it."""
