from tests.docs.setups import chats, checkpoints


def prepare(folder):
    checkpoints.prepare(folder)
    chats.prepare(folder)
