"""mmoom as a user gets it: installed by pip beside a torch and mmdet that they already have."""

import pytest

from tests.end_to_end.launch import ROOT
from tests.end_to_end.scenarios import FaultySet
from tests.support.installed import call, install  # noqa: F401 (a fixture)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group('data_limit'),
    pytest.mark.only_on('cpu', reason='other devices put the checkout on the import path'),
]


def test_pip_adds_the_whole_package_and_nothing_else(install):
    added = {path.name.split('-')[0] for path in install.site_packages.iterdir()}
    assert added == {'mmoom', 'stack.pth'}

    def files(package):
        paths = (path for path in package.rglob('*') if path.is_file() and path.suffix != '.pyc')
        return {path.relative_to(package).as_posix() for path in paths}

    assert files(install.site_packages / 'mmoom') == files(ROOT / 'mmoom') >= {'py.typed'}


def test_it_trains_through_faulty_labels_and_its_command_reports_them(install, tmp_path):
    data = FaultySet.drawn(tmp_path / 'shapes')
    run = data.check_retinanet_trains_through_it(tmp_path / 'run', install.python)
    install.check_it_was_imported(run)

    call(install.python.with_name('mmoom'), 'report', run.work_dir, cwd=tmp_path)
    page = (run.work_dir / 'mmoom_report.html').read_text(encoding='utf-8')
    assert all(name in page for name in data.faulty)


def test_it_finishes_under_the_data_limit(install, data_limit, tmp_path):
    run = data_limit.check_rtmdet_finishes_with_the_same_weights(tmp_path / 'run', install.python)
    install.check_it_was_imported(run)
