"""What a model tells of each variable: where it is stored, its depth, and how to recognize it after a reload."""
