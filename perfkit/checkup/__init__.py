"""Whether a machine is set up for perfkit, and whether perfkit is right on it."""
