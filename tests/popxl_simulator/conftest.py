import pytest

from mlrun.popxl_simulator.context import CONTEXT
from popxl_simulator.harness import popxl


@pytest.fixture(autouse=True)
def clean_context():
    """Like the SDK's, the building context stays as an exception left it."""
    yield
    CONTEXT.reset()


@pytest.fixture
def ir():
    """A one-replica Ir whose main graph is selected."""
    with popxl.Ir().main_graph as graph:
        yield graph.ir
