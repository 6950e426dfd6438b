"""What is known of the graphs seen so far, in memory and on disk."""
