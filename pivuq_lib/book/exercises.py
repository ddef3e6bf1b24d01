"""Check an exercise's answer, without revealing the solution or stopping the notebook."""

from typing import Any

import numpy as np


def _describe_mismatch(answer: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """Return a hint on how `answer` differs from `expected`, or None if they match."""
    if callable(expected):
        return None if expected(answer) else "that is not it"
    if isinstance(expected, str):
        return None if str(answer).strip().lower() == expected.lower() else "that is not it"
    values = np.asarray(answer, float)
    if values.shape != np.shape(expected):
        return f"give {np.size(expected)} number{'s' * (np.size(expected) > 1)}"
    if np.allclose(values, expected, rtol, atol):
        return None
    if values.ndim or np.isnan(values):
        return "that is not it"
    return "that is too high" if values > expected else "that is too low"


def check_answer(answer: Any, expected: Any, rtol: float = 0.05, atol: float = 0) -> None:
    """Print whether an answer is correct.

    Parameters
    ----------
    answer : object
        The student's answer; `...` if there is none.
    expected : str, array-like or callable
        A case-insensitive name, one or more numbers, or a predicate of the answer.
    rtol, atol : float
        Relative and absolute tolerance for numbers.
    """
    if answer is ...:
        print("Not answered yet.")
        return
    try:
        mismatch = _describe_mismatch(answer, expected, rtol, atol)
    except TypeError, ValueError, AttributeError, LookupError:
        mismatch = "the exercise asks for another kind of answer"
    print(f"Not yet: {mismatch}." if mismatch else "Correct.")
