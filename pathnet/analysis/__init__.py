"""What a trained layer holds: masses, radii and narrower copies."""
