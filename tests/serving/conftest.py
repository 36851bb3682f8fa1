from contextlib import ExitStack

import pytest

from tests.serving.fixtures import SteppedNode, write_config, write_model
from tests.serving.peers import reserve_port, run_destination


@pytest.fixture
def destination_port():
    with reserve_port() as port:
        yield port


@pytest.fixture
def deliveries(destination_port):
    with run_destination(destination_port) as datasets:
        yield datasets


@pytest.fixture
def start_node(tmp_path, destination_port, monkeypatch):
    """`start_node(channels, optional, **settings)` abandons the previous node, as a kill would."""
    with ExitStack() as stack, reserve_port() as port:

        def start(channels=("CT",), optional=(), **settings):
            stack.close()
            write_model(tmp_path / "model.safetensors", channels, optional)
            return SteppedNode(write_config(tmp_path, port, destination_port, **settings), stack, monkeypatch)

        yield start
