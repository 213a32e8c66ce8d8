"""`flopsx run`: a launcher for a command, and an agent in each process that runs a model."""
