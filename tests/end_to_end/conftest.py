import pytest

pytest.register_assert_rewrite('tests.end_to_end.launch', 'tests.end_to_end.scenarios')


@pytest.fixture(scope='session')
def data_limit(tmp_path_factory):
    """Its tests share an xdist group, so that only one worker measures it."""
    from tests.end_to_end.scenarios import DataLimit

    return DataLimit(tmp_path_factory.mktemp('data_limit'))
