"""What devices this machine has."""
