"""What a merge finds out by comparing the ranks of a job."""
