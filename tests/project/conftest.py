import shutil

import pytest

from tests.project.programs import cosmo


@pytest.fixture(scope="session")
def _new_project(tmp_path_factory):
    cosmo("init", folder := tmp_path_factory.mktemp("project") / "app", "--namespace", "lab")
    return folder


@pytest.fixture
def project(_new_project, tmp_path):
    """What `cosmo init` makes."""
    return shutil.copytree(_new_project, tmp_path / "app")
