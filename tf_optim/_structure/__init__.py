"""What a model tells of each variable: its kind, its axes, its depth, and how to recognize it after
a reload.
"""
