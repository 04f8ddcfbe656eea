"""Each case is worked out in its comment."""

from math import sqrt

import pytest

from shepherd.meta import Rollout, Tree, avg_at_k
from shepherd.meta.trees import credit


def leaf(reward, turns=1, fork=0, siblings=()):
    return Rollout(None, fork, reward, turns=[None] * turns, siblings=list(siblings))


def advantages(roots, normalize=False):
    credit(roots, normalize)
    return [pytest.approx(one.advantages) for one in Tree(None, roots).leaves]


def test_with_no_forks_it_is_grpo():
    # The mean is 1/4, and the deviation sqrt(3)/4.
    roots = [leaf(1, 2), leaf(0), leaf(0), leaf(0)]
    assert advantages(roots) == [[0.75, 0.75], [-0.25], [-0.25], [-0.25]]
    assert advantages(roots, True) == [[sqrt(3)] * 2, *[[-1 / sqrt(3)]] * 3]


def test_a_prefix_is_judged_among_roots_and_a_suffix_among_siblings():
    # The first fork group is 0, 1, 1, 1, worth 3/4. The second is 1, 0, 0, 0, worth 1/4. Their mean is 1/2.
    first = leaf(0, 3, siblings=[leaf(1, 2, 1), leaf(1, 1, 1), leaf(1, 1, 1)])
    second = leaf(1, 3, siblings=[leaf(0, 1, 2) for _ in range(3)])
    assert advantages([first, second]) == [
        *([0.25, -0.75, -0.75], [0.25, 0.25], [0.25], [0.25]),
        *([-0.25, -0.25, 0.75], [-0.25], [-0.25], [-0.25]),
    ]


def test_two_fork_points_on_one_root():
    # At turn 2: 1 and 0, worth 1/2. At turn 1: that 1/2 and 0, worth 1/4. Among roots: 1/4 and 1, with mean 5/8.
    root = leaf(1, 4, siblings=[leaf(0, 1, 1), leaf(0, 1, 2)])
    assert advantages([root, leaf(1)]) == [[-0.375, 0.25, 0.5, 0.5], [-0.25], [-0.5], [0.375]]


def test_ties_give_zero_even_where_a_mean_is_rounded():
    # The mean of three 0.1s is not 0.1 in floating point.
    root = leaf(0.1, 2, siblings=[leaf(0.1, 1, 1), leaf(0.1, 1, 1)])
    assert advantages([root, leaf(0.1)], True) == [[0, 0], [0], [0], [0]]
    assert advantages([leaf(0), leaf(0)], True) == [[0], [0]]
    assert advantages([leaf(1)], True) == [[0]]


def test_a_leaf_with_no_score_is_left_out_of_its_group():
    # The group is 1 and 0, worth 1/2. The roots are 1/2 and 0.
    root = leaf(1, 2, siblings=[leaf(None, 1, 1), leaf(0, 1, 1)])
    assert advantages([root, leaf(None, 3), leaf(0)]) == [[0.25, 0.5], [], [-0.5], [], [-0.25]]
    # With every sibling failed, the suffix has nothing to be compared with.
    assert advantages([leaf(1, 2, siblings=[leaf(None, 1, 1)]), leaf(0)]) == [[0.5, 0], [], [-0.5]]


def test_avg_at_k_weighs_problems_equally_and_ignores_siblings():
    first = Tree(None, [leaf(1, siblings=[leaf(0)]), leaf(None)])
    assert avg_at_k([first, Tree(None, [leaf(1)])]) == 0.75
