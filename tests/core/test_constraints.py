import pickle
import random

import pytest

from kexp.core.constraints import Constraint
from kexp.core.errors import InputError

VALUES = {"A": 12, "B": 5, "kind": "v2", "shape": (4, 9), "on": True, "hardware.sms": 132}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("A >= B", True),
        ("1 < B < A < 12", False),
        ("cdiv(A, B) == 3 and next_pow2(B) == 8", True),
        ("kind in ['v1', 'v2'] and not (A % 4)", True),
        ("(A if kind == 'v1' else B) * 2 <= hardware.sms // 13", True),
        ("on == true or 1 / 0", True),
        ("shape[-1] > max(A, B)", False),
    ],
)
def test_evaluates(text, holds):
    assert Constraint(text).holds(VALUES) is holds
    assert pickle.loads(pickle.dumps(Constraint(text))).holds(VALUES) is holds


def expression(rng, depth):
    """Text and its value, worked out without the parser."""
    if depth == 0:
        return rng.choice([("A", 12), ("B", 5), (str(number := rng.randint(1, 9)), number)])
    (left, a), (right, b) = expression(rng, depth - 1), expression(rng, rng.randrange(depth))
    forms = [(f"({left} + {right})", a + b), (f"({left} - {right})", a - b), (f"({left} * {right})", a * b)]
    forms += [(f"min({left}, {right})", min(a, b)), (f"({left} if {left} < {right} else -{right})", a if a < b else -b)]
    return rng.choice([*forms, *([(f"({left} // {right})", a // b), (f"({left} % {right})", a % b)] if b else [])])


@pytest.mark.parametrize("seed", range(5))
def test_random_arithmetic(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text, value = expression(rng, 3)
        assert Constraint(f"{text} == {value}").holds(VALUES), text


def test_random_text_is_a_constraint_or_an_input_error():
    rng, outcomes = random.Random(0), set()
    tokens = ["A", "kind", "shape", "1", "0", "(", ")", "[", "]", "<", "+", "**", "/", ".", ",", " not ", "min", "'"]
    for _ in range(5000):
        try:
            outcomes.add(Constraint(" ".join(rng.choices(tokens, k=rng.randint(1, 6)))).holds(VALUES))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').getcwd()", "may not contain"),
        ("open('file')", "calls 'open'"),
        ("[x for x in shape]", "may not contain"),
        ("A = 3", "not an expression"),
        ("kind.__class__", "needs a value"),
        ("9 ** 9 ** 9", "at most 1024 bits"),
        ("kind * 10 ** 12", "needs numbers"),
        ("A / (B - 5)", "A=12, B=5"),
        ("-" * 500 + "1", "nested deeper"),
        ("1 + " * 900 + "1", "longer than"),
    ],
)
def test_refuses(text, cause):
    with pytest.raises(InputError, match=cause):
        Constraint(text).holds(VALUES)
