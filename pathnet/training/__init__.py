"""`fit`, and the run that it drives."""
