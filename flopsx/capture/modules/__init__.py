"""The modules and regions that a session meets: their calls, tree and parameters."""
