"""Plain data that every floor shares. Standard library only."""
