"""Whether two modules compute the same, found by running both. `compare` has the method."""
