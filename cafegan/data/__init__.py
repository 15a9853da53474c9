"""Writing datasets and reading them in a fixed order."""
