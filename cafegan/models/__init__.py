"""The networks. Activations are (batch, height, width, channels) throughout."""
