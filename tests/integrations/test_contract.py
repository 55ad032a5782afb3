"""Every integration keeps the same contract. tests/support/contract.py has the checks."""

import pytest

from tests.support import contract

# Each is a module in tests/support/integrations. It is skipped if its library is missing.
DRIVERS = [
    'runner',
    pytest.param('flexible_runner', marks=pytest.mark.slow),
    pytest.param('gan', marks=pytest.mark.slow),
    'guard',
    pytest.param('transformers_trainer', marks=pytest.mark.trainer),
    pytest.param('lightning_trainer', marks=pytest.mark.trainer),
]
ON_SEVERAL_RANKS_ONLY = [
    pytest.param('sharded_guard', marks=pytest.mark.slow),
    pytest.param('sharded_transformers', marks=pytest.mark.trainer),
    pytest.param('sharded_lightning', marks=pytest.mark.trainer),
]

each_check = pytest.mark.parametrize('check', contract.CHECKS, ids=lambda check: check.__name__)


def require(driver):
    pytest.importorskip(f'tests.support.integrations.{driver}', exc_type=ModuleNotFoundError)


@each_check
@pytest.mark.parametrize('driver', DRIVERS)
def test_on_one_rank(tmp_path, driver, check):
    require(driver)
    check(tmp_path, driver)


@each_check
@pytest.mark.parametrize('driver', DRIVERS + ON_SEVERAL_RANKS_ONLY)
def test_on_two_ranks(on_ranks, driver, check):
    require(driver)
    on_ranks(2, check, driver=driver)
