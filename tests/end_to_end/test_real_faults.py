import re

import pytest

from tests.end_to_end.scenarios import FaultySet

pytestmark = pytest.mark.slow


def test_retinanet_trains_an_epoch_of_bccd_and_names_its_two_faulty_labels(tmp_path):
    run = FaultySet.bccd().check_retinanet_trains_through_it(tmp_path / 'run')
    assert run.checkpoint['meta']['iter'] == 292 / 4


@pytest.mark.quick
def test_retinanet_trains_through_a_zero_size_box_and_names_its_image(tmp_path):
    FaultySet.drawn(tmp_path / 'shapes').check_retinanet_trains_through_it(tmp_path / 'run')


@pytest.mark.xdist_group('data_limit')
@pytest.mark.only_on('cpu', reason="RLIMIT_DATA limits the host's memory")
def test_the_data_limit_kills_stock_rtmdet(data_limit, tmp_path):
    run = data_limit.train([], tmp_path / 'run')
    assert run.status != 0
    assert len(run.scalars) == 1
    last_line = run.output.strip().splitlines()[-1]
    assert re.search("can't allocate memory|bad_alloc|could not (create|execute) a prim", last_line)


@pytest.mark.xdist_group('data_limit')
@pytest.mark.only_on('cpu', reason="RLIMIT_DATA limits the host's memory")
def test_rtmdet_finishes_under_the_data_limit_with_the_uncapped_weights(data_limit, tmp_path):
    data_limit.check_rtmdet_finishes_with_the_same_weights(tmp_path / 'run')
