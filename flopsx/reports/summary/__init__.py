"""The sentences that a report shows above and below its table."""
