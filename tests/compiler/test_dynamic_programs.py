"""Random programs with run-time sizes match eager code. tests/jobs/guarded.py runs any number of them."""

from collections import Counter

import pytest

from tests.support.dynamic_programs import check_dynamic_program
from tests.support.paths import TESTS
from tests.support.processes import run_python


def test_random_programs_match_eager_and_reuse_their_code():
    counts = sum((check_dynamic_program(seed)[0] for seed in (3, 22, 23, 32)), Counter())
    # The first of seven calls compiles. So does a call with an argument of size 0 or 1, or one that fails a guard.
    assert counts["reused"] >= 0.6 * counts["calls"]


@pytest.mark.heavy
def test_results_do_not_depend_on_the_number_of_threads():
    """These programs multiply and reduce arrays of over 65,000 elements."""
    source = f"""
        import sys
        sys.path.insert(0, {str(TESTS.parent)!r})
        from tests.support.dynamic_programs import check_dynamic_program
        print([check_dynamic_program(seed)[1] for seed in (3, 10, 21)])"""
    assert run_python(source, WENGERT_THREADS="1") == run_python(source, WENGERT_THREADS="3")
