"""Changes to a model or to its counts that stand for the techniques of real jobs."""
