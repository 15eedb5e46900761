"""What a run folder holds, and the rules of its files. No I/O."""
