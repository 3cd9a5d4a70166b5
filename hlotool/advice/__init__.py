"""What is wrong with a step, and what else could be tried."""
