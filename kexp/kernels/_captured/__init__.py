"""What `kexp capture` saves of a launch, and how it becomes a launch again."""
