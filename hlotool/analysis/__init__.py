"""What instructions mean. Edits nothing and costs nothing."""
