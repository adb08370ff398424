from tests.docs.setups.chat_datasets import prepare

__all__ = ["prepare"]
