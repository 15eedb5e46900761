"""What earlier runs mean for this one."""
