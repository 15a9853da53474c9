"""The run folder. Nothing here imports torch."""
