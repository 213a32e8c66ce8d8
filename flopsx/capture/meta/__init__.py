"""Makes a model on the meta device run as it would on a GPU."""
