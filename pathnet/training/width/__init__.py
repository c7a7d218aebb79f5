"""What a review does between stretches of steps: to the neurons, and to the step size."""
