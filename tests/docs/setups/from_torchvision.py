from tests.docs.setups.datasets import prepare

__all__ = ["prepare"]
