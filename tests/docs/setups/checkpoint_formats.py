from tests.checkpoints.trainer_folders import dcp, write


def prepare(folder):
    write(folder / "step-500", dcp(change_index=lambda index: index.planner_data.update(extra=("epoch",))))
