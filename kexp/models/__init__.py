"""Models, and the kernel shapes that follow from how they are sharded."""
