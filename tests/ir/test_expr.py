import itertools
import random

import pytest

from dnnc.ir import expr
from dnnc.ir.expr import Index, Symbol, Unresolved

I, J, N = Index("i", 12), Index("j", 4), Symbol("N")  # noqa: E741
i, j, n = map(expr.of, (I, J, N))


def test_division_disappears_where_ranges_allow():
    assert ((i * 4 + j) // 4, (i * 4 + j) % 4) == (i, j)
    assert (i * 4 + j) // 8 == i // 2
    assert (n * 6 + j) // 6 == n
    assert (n * i * 3) // n == i * 3


@pytest.mark.parametrize("shape", [(3, 4, 5), (n, 7, 1, 2), (2, n, n)])
def test_flatten_undoes_unflatten(shape):
    position = expr.of(Index("p", expr.product(shape)))
    assert expr.flatten(expr.unflatten(position, shape), shape) == position


def test_a_symbol_has_no_value():
    with pytest.raises(Unresolved) as caught:
        int(n * 2)
    assert caught.value.names == {"N"}


def test_the_elements_of_a_vector_share_their_condition():
    conditions = {expr.range_conditions([i * 4 + offset], [48]) for offset in range(4, 8)}
    assert conditions == {(10 - i,)}


def random_expression(rng, depth):
    """An expression, and the same as a Python function of (i, j, n)."""
    if depth == 0:
        k = rng.randint(-5, 9)
        return rng.choice([(i, lambda v: v[0]), (j, lambda v: v[1]), (n, lambda v: v[2]), (k, lambda v: k)])
    (a, f), (b, g), k = (
        random_expression(rng, depth - 1),
        random_expression(rng, depth - 1),
        rng.choice([2, 3, 4, 8, 12]),
    )
    return rng.choice(
        [
            (a + b, lambda v: f(v) + g(v)),
            (a * k - b, lambda v: f(v) * k - g(v)),
            (a * n + b, lambda v: f(v) * v[2] + g(v)),
            (a // k, lambda v: f(v) // k),
            (a % k, lambda v: f(v) % k),
            (a // (n * k), lambda v: f(v) // (v[2] * k)),
            (a % n, lambda v: f(v) % v[2]),
        ]
    )


def test_rewrites_and_proofs_agree_with_python():
    rng, proofs = random.Random(0), 0
    for _ in range(300):
        value, function = random_expression(rng, 3)
        value, is_proved = expr.merge_digits(value), expr.is_nonnegative(value)
        proofs += is_proved
        for point in itertools.product((0, 5, 11), (0, 3), (1, 2, 7)):
            assert expr.evaluate(value, dict(zip((I, J, N), point, strict=True))) == function(point), value
            assert function(point) >= 0 or not is_proved, value
    assert proofs > 50
