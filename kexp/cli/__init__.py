"""The commands: their flags, and the printing of what the floors below have to say."""
