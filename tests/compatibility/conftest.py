import pytest

from tests.compatibility.release import HOME, RELEASES, copy_home


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def recorded(request):
    return request.param


@pytest.fixture(scope="module")
def home(recorded, tmp_path_factory):
    """A copy of the files that a user of that release has."""
    folder = tmp_path_factory.mktemp("release") / "home"
    return copy_home(recorded / "home", folder, HOME, folder)
