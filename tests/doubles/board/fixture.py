import pytest

from tests.doubles.board import IS_SUPPORTED, Board


@pytest.fixture(scope="session")
def _running_board(tmp_path_factory, shared):
    if not IS_SUPPORTED:
        pytest.skip("this torch cannot have a device that is written in Python")
    board = Board(tmp_path_factory.mktemp("board"), shared / "profiles")
    yield board
    board.close()


@pytest.fixture
def board(_running_board):
    """A stand-in NPU with default settings. See tests/doubles/board/__init__.py."""
    _running_board.reset()
    return _running_board
