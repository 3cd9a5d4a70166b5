"""What the pytest plugin is made of. Nothing here imports pytest."""
