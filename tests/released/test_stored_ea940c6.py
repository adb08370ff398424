"""Prepared folders, loader states and runs of release ea940c6. Only public names are used.

A failure here means that users' stored data no longer opens. Fix the code, and keep the samples.
"""

import shutil

import pytest
import torch

import loadstone
from loadstone.chat.data import prepare
from tests.released import cases_ea940c6 as cases
from tests.released.cases import processor_of
from tests.released.cases_ea940c6 import SAMPLES, digest, recorded


@pytest.fixture(autouse=True)
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(cases.copy_chats(tmp_path / "chats"))


def copy_run(name):
    return shutil.copytree(SAMPLES / "runs" / name, name)


@pytest.mark.parametrize("name", cases.PREPARED)
def test_a_prepared_folder_gives_the_same_samples(name):
    assert list(map(digest, cases.prepared(name))) == recorded("samples")[name]


def test_references_and_kept_columns_are_still_there():
    assert cases.prepared("prompt").reference(0) == "A van."
    assert list(cases.prepared("labelled").get_batch([3, 2])["id"]) == [3, 2]


@pytest.mark.parametrize("name", ["pixels", "source"])
def test_a_prepared_folder_can_be_split_and_deduplicated(name):
    dataset = cases.prepared(name)
    assert len(dataset.deduplicate()) == sum(map(len, dataset.split(0.5))) == len(dataset) == 9


@pytest.mark.parametrize("name", cases.PREPARED)
def test_a_job_that_runs_again_finds_its_folder_finished(name):
    rows, options = cases.PREPARED[name]
    folder = shutil.copytree(SAMPLES / "prepared" / name, "again")
    report = prepare(rows, processor_of(cases.FAMILY), folder, workers=1, **options)
    assert report.reused_rows == report.rows == len(recorded("samples")[name])


@pytest.mark.parametrize("kind", recorded("loader-states"))
def test_a_loader_state_gives_the_same_next_batches(kind):
    loader, saved = cases.loaders()[kind], recorded("loader-states")[kind]
    loader.load_state_dict(saved["state"])
    for part in ("rest of the epoch", "next epoch"):
        assert saved[part]
        assert list(map(digest, loader)) == saved[part], part


def test_a_save_in_pieces_restores_into_a_plain_model():
    model = cases.Regression()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    assert loadstone.Run.open(copy_run("pieces")).restore(model=model, optimizer=optimizer) == 1
    found = {
        key: [weight.tolist(), optimizer.state[weight]["exp_avg"].tolist()]
        for key, weight in model.named_parameters()
    }
    assert found == recorded("pieces")


def test_a_save_in_pieces_opens_as_a_checkpoint():
    with loadstone.open(SAMPLES / "runs" / "pieces") as checkpoint:
        found = {key: values.tolist() for key, values in checkpoint.state_dict().items()}
    assert found == {key: weight for key, (weight, _) in recorded("pieces").items()}


# Another version of a trainer has other default settings, which is reported.
@pytest.mark.filterwarnings("ignore::loadstone.LoadstoneWarning")
@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_an_attached_job_goes_on(trainer):
    run = copy_run(trainer)
    (stopped_at,) = loadstone.Run.open(run).steps
    if trainer == "transformers":
        model = cases.train_with_transformers(run, "out")
    else:
        model = cases.train_with_lightning(run, 2)
    torch.testing.assert_close(cases.weights_of(model), recorded("trained")[trainer], rtol=0, atol=1e-5)
    assert list(loadstone.Run.open(run).steps) == [stopped_at, 2 * stopped_at]
