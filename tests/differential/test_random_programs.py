"""The quick mode. `python tests/sweep.py 1 --first N --shrink` simplifies case N, and `sweep.py 20000` tries more."""

import pytest
from differential.cases import for_case
from differential.checks import check

QUICK_CASES = 300


@pytest.mark.parametrize("number", range(QUICK_CASES))
def test_case(number):
    for_case(number, check)
