"""The fixture for tests on several ranks."""

import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope='package')
def clusters():
    running = {}
    yield running
    for cluster in running.values():
        cluster.close()


@pytest.fixture
def on_ranks(clusters, tmp_path_factory, tmp_path):
    """on_ranks(size, function, **arguments) runs function(folder, **arguments) on every rank."""

    def run(size, function, **arguments):
        if size in clusters and clusters[size].is_broken:
            clusters.pop(size).close()
        if size not in clusters:
            clusters[size] = Cluster(size, tmp_path_factory.mktemp('cluster'))
        return clusters[size].run(function, folder=tmp_path, **arguments)

    return run
