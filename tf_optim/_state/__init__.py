"""What an optimizer holds: each variable's slots, the counters and the hyperparameter tables."""
