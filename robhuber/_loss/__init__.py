"""The pairwise Huber loss: exact sums, bounds at zero, cached lines and components."""
