"""The sources of step boundaries and of the time that is spent outside the model."""
