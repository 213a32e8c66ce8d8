"""Each file here looks for one kind of problem in a profile, and `ranking` orders the findings."""
