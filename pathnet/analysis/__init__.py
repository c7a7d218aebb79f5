"""What a trained layer holds: masses, radii, the tangent kernel and narrower copies."""

from pathnet import moved

__getattr__ = moved.submodules(__name__)
