"""Settings and presets. Nothing here imports torch."""
