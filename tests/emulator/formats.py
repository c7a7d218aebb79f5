"""The number formats that NumPy lacks, to and from float32."""

import numpy as np

NARROW = ("bf16", "f16")


def widen(values, kind):
    """Any array of 16-bit floats or of their pairs, as a float32 for each."""
    if kind.startswith("f16"):
        return values.view(np.float16).astype(np.float32)
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def narrow(values, kind):
    """The bits of the nearest 16-bit floats, with ties to even."""
    if kind.startswith("f16"):
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16)


def round_to_tf32(values, ties_away):
    bits = values.view(np.uint32)
    half = 0x1000 if ties_away else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isfinite(values), (bits + half) & 0xFFFFE000, bits)


def as_multiplied(words, kind):
    """What a tensor core makes of 32-bit words, in float64. It ignores TF32's last 13 bits."""
    values = (words & 0xFFFFE000).view(np.float32) if kind == "tf32" else widen(words, kind)
    return values.astype(np.float64)


def toward_zero(exact):
    """float64 to float32, as tensor cores round their sums."""
    nearest = exact.astype(np.float32)
    too_large = np.isfinite(nearest) & (np.abs(nearest) > np.abs(exact))
    return (nearest.view(np.uint32) - too_large).view(np.float32)


def flush(values):
    return np.where(np.abs(values) < np.finfo(values.dtype).tiny, values * 0, values)
