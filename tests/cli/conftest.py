import contextlib

import pytest
from mock_server import MockServer


@pytest.fixture
def server():
    with contextlib.closing(MockServer()) as mock:
        yield mock
