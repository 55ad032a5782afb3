import pytest

from tests.support import bad_data


@pytest.mark.parametrize('counts', [1, 2])
def test_a_bad_label_on_one_rank_is_skipped_by_all(on_ranks, counts):
    assert on_ranks(2, bad_data.label_on_one_rank, counts=counts) == [[(1, 1), (4, 0)]] * 2


def test_damaged_files_on_one_rank_are_skipped_and_named_by_all(on_ranks):
    assert on_ranks(2, bad_data.damaged_files_on_one_rank) == [[['5.png', '7.png'], ['8.png']]] * 2


def test_a_fault_that_stays_on_one_rank_stops_all(on_ranks):
    first, second = on_ranks(2, bad_data.labels_that_stay_bad)
    assert first == second and '(rank 1) has the label 7' in first


@pytest.mark.only_on('cpu', reason='on a device, a label out of range is an assert')
def test_a_complaint_under_guard_is_answered_by_all_ranks_together(on_ranks):
    on_ranks(2, bad_data.complaints_under_guard)
