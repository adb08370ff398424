from tests.runs.pickled_project import write_project


def prepare(folder):
    write_project(folder)
