import shutil

from tests.docs.setups import chats
from tests.support import ROOT, run_python, shared


def prepare(folder):
    chats.prepare(folder)
    run_python(ROOT / "examples" / "make_shapes.py", folder / "shapes")
    # A folder of that name is opened in place of the hub's repository.
    shutil.copytree(shared("data/models/qwen2-vl"), folder / "Qwen" / "Qwen2-VL-2B-Instruct")
