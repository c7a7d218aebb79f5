"""Dividing a test's combinations of parameters between CI, `make test-full` and the longest run."""

import itertools

import pytest


def _pairs(case):
    return set(itertools.combinations(enumerate(case), min(2, len(case))))


def covering_pairs(everything, sample=()):
    """Return the sample and a few more cases, among which any two parameters meet in every way."""
    chosen = list(sample)
    missing = set().union(*map(_pairs, everything)).difference(*map(_pairs, chosen))
    while missing:
        chosen.append(max(everything, key=lambda case: len(_pairs(case) & missing)))
        missing -= _pairs(chosen[-1])
    return chosen


def cases(*axes, sample):
    """Return all combinations of these axes' hashable values, as marked parameters.

    CI runs the `sample`, `make test-full` every pair of values, and `make test-exhaustive` all.
    """
    everything = list(itertools.product(*axes))
    assert set(sample) <= set(everything)
    in_full = covering_pairs(everything, sample)

    def marks(case):
        if case in sample:
            return [pytest.mark.slow]
        return [pytest.mark.full] if case in in_full else [pytest.mark.full, pytest.mark.exhaustive]

    return [pytest.param(*case, marks=marks(case)) for case in everything]
