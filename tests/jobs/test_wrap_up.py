"""When a job wraps up, for contexts that grow as real ones do."""

from hypothesis import given
from hypothesis import strategies as st

from cosmo_deerflow.jobs.wrap_up import Pace
from cosmo_deerflow.usage import Usage


@given(st.integers(2000, 15_000), st.integers(200, 20_000), st.integers(150_000, 5_000_000))
def test_the_report_fits_although_each_call_sends_a_longer_context(first, growth, budget):
    pace, calls, used, context = Pace(0, 0), [], 0, first
    while True:
        calls.append(Usage(context, 150, context + 150))
        used, context = used + context + 150, context + 150 + growth
        pace.model_answered(0, used)
        if pace.is_short_of_tokens(calls, used, budget):
            break
    with_report = used + context + 4000
    assert budget - 2 * (context + growth) - 8000 <= with_report <= budget


def test_the_slower_the_model_the_earlier_it_wraps_up():
    quick, slow = Pace(0, 0), Pace(0, 0)
    quick.model_answered(5, 0)
    slow.model_answered(200, 0)
    assert [pace.is_short_of_time(600, 3600) for pace in (quick, slow)] == [False, True]
    assert quick.is_short_of_time(300, 3600)
