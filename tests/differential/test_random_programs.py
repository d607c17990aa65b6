"""The quick mode. `python tests/sweep.py 1 --first N --shrink` simplifies case N, and `sweep.py 20000` tries more."""

import re

import pytest
from differential.cases import for_case
from differential.checks import check
from differential.steps import UNARY

from dnnc.primitives import PRIMITIVES

QUICK_CASES = 300


@pytest.mark.parametrize("number", range(QUICK_CASES))
def test_case(number):
    for_case(number, check)


def test_the_cases_have_every_primitive():
    programs = []
    for number in range(QUICK_CASES):
        for_case(number, lambda case: programs.append(str(case.program)))
    assert len(set(programs)) == QUICK_CASES
    assert set(PRIMITIVES) - set(re.findall(r"(\w+)\(", "".join([*programs, *UNARY]))) == {"gradient"}
