import pytest


@pytest.fixture(autouse=True)
def own_cache(project):
    """Nothing is left in the user's."""
