from tests.agent.conftest import node

__all__ = ["node"]
