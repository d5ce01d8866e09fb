import pytest

from tests.project.programs import cosmo


@pytest.fixture
def project(tmp_path):
    """What `cosmo init` makes."""
    cosmo("init", tmp_path / "app", "--namespace", "lab")
    return tmp_path / "app"
