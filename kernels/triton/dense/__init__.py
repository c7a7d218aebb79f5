"""The dense route: up to 16 outputs, with the activations saved."""
