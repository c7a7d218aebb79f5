"""What the periodic evaluations do to the neurons and to the learning rate."""
