from tests.sharing.conftest import team

__all__ = ["team"]
