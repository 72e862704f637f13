import os

import pytest

from tests.chaos.network import can_make_namespaces
from tests.helm.chart import program
from tests.helm.control_plane import ControlPlane, inside


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    for name in ("helm", "etcd", "kube-apiserver", "kube-controller-manager"):
        program(name)
    if os.geteuid() != 0 or not can_make_namespaces():
        pytest.skip("needs root, and network namespaces")
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")).running() as started:
        yield started


@pytest.fixture(scope="module")
def plane(control_plane):
    """The module's tests run in the cluster's network."""
    with inside(control_plane.namespace):
        yield control_plane
