"""A folder for each thing that users ask for, with its public function and its result."""
