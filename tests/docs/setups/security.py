from tests.docs.setups.checkpoints import prepare

__all__ = ["prepare"]
