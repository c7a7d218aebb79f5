"""`make test-full` leaves out combinations of a test's parameters, but no pair of values."""

import itertools

from tests.combinations import cases


def test_the_full_tests_hold_every_pair_of_values_in_few_cases():
    axes, sample = (range(3), "ab", range(4), range(6)), [(2, "b", 1, 5)]
    marked = {
        case.values: {mark.name for mark in case.marks} for case in cases(*axes, sample=sample)
    }
    assert list(marked) == list(itertools.product(*axes))
    assert [case for case, marks in marked.items() if "full" not in marks] == sample
    run = [case for case, marks in marked.items() if "exhaustive" not in marks]
    assert len(run) < len(marked) / 5
    for i, j in itertools.combinations(range(4), 2):
        assert {(case[i], case[j]) for case in run} == set(itertools.product(axes[i], axes[j]))
