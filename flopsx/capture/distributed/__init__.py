"""Probes for distributed jobs: the rank, waits for collectives, and FSDP."""
