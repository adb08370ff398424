import json
import math
import random
import shutil
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedulers

from loadstone import LoadstoneWarning, Run
from loadstone.checkpoints.saves.tree import Unread, replace_leaves, unpack
from loadstone.errors import FormatError, MismatchError, UsageError
from loadstone.runs.objects.state_tree import pack
from loadstone.tensors.tensor import from_array
from tests.support import run_python

SAMPLE = Path(__file__).parent / "sample-v1"


@pytest.fixture
def run(tmp_path):
    return Run.create(tmp_path)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
        assert repr(found.to_dense().tolist()) == repr(expected.to_dense().tolist())
    else:
        assert repr(found) == repr(expected)


def save_folder(run, step):
    return next((run.path / "saves").glob(f"*-step-{step}"))


def flip_a_bit(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.text(max_size=3) | st.sampled_from(["$tensor", "$dict"]) | st.integers() | st.tuples(st.integers())
states = st.recursive(
    leaves | st.integers(0, 3).map(np.arange),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=10,
)


@given(states)
def test_any_plain_state_round_trips_through_strict_json(state):
    packed = pack(state, "thing")
    tree = json.loads(json.dumps(packed.tree, allow_nan=False))
    unread = unpack(tree, lambda key: (from_array(packed.tensors[key].parts[0].values), []), None)
    assert_same(replace_leaves(unread, Unread, Unread.read), state)


def test_every_kind_of_value_round_trips(run):
    grid = torch.arange(12.0).reshape(3, 4)
    dtypes = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.bool, torch.int8, torch.complex128]
    state = {
        "dtypes": [grid.to(dtype) for dtype in dtypes],
        "views": (grid, grid.T, grid[1], grid[:, 1], grid[0, 0].expand(2, 2), grid[:0], torch.tensor(3)),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "sparse": grid.to_sparse(),
        "numpy": [
            np.eye(2)[::-1],
            np.float32(1.5),
            np.float64(2),
            np.array(7),
            np.array([1j]),
            np.complex128(1j),
        ],
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
        "__metadata__": torch.ones(2),
        3: {(1, 2): Counter({30: 1}), "set": {1}, "queue": deque([1], 5), "ordered": OrderedDict(z=1)},
        "odd": [
            math.inf,
            1 << 100,
            b"\0",
            1j,
            Path("a/b"),
            torch.float16,
            torch.Size([2]),
            torch.device("cpu"),
        ],
    }
    run.save(1, thing=state)
    restored = {"stale": 1}
    run.restore(thing=restored)
    assert_same(restored, state)


def tied_model():
    model = nn.Sequential(nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Linear(8, 50, bias=False))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_in_a_file_that_safetensors_reads(run):
    model, fresh = tied_model(), tied_model()
    run.save(1, model=model)
    stored = load_file(save_folder(run, 1) / "model.safetensors")
    assert set(stored) == set(model.state_dict()) - {"2.weight"}
    assert torch.equal(stored["0.weight"], model[0].weight)
    state = run.state_dict(framework="torch")
    assert state["2.weight"] is state["0.weight"] and state._metadata == model.state_dict()._metadata
    run.restore(model=fresh)
    assert_same(fresh.state_dict(), model.state_dict())
    assert fresh[2].weight is fresh[0].weight


def test_the_manifest_has_checksums_and_versions(run):
    run.save(1, model=nn.Linear(2, 2))
    folder = save_folder(run, 1)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["libraries"]["torch"] == torch.__version__
    assert manifest["files"] == {
        file.name: {"bytes": file.stat().st_size, "crc32": f"{zlib.crc32(file.read_bytes()):08x}"}
        for file in folder.iterdir()
        if file.name != "manifest.json"
    }


TRAINERS = [
    ("Adam", lambda o: schedulers.MultiStepLR(o, [2, 5])),
    ("AdamW", lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=20)),
    ("SGD", lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2)),
    ("RMSprop", lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step)),
    ("Adagrad", lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [4])),
    ("Adafactor", lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4)),
    ("LBFGS", lambda o: schedulers.ExponentialLR(o, 0.5)),
    ("NAdam", lambda o: schedulers.ReduceLROnPlateau(o, patience=0)),
]


@pytest.mark.parametrize(("optimizer", "scheduler"), TRAINERS, ids=[name for name, _ in TRAINERS])
def test_torchs_optimizers_and_schedulers_go_on_exactly(run, optimizer, scheduler):
    def build():
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        built = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu")
        return {"model": model, "optimizer": built, "scheduler": scheduler(built), "scaler": scaler}

    def train(model, optimizer, scheduler, scaler):
        def loss():
            optimizer.zero_grad()
            value = model(torch.randn(5, 4)).square().mean()
            value.backward()
            return value.detach()

        for _ in range(3):
            value = optimizer.step(loss)
            scheduler.step(*[value] * isinstance(scheduler, schedulers.ReduceLROnPlateau))

    first, second = build(), build()
    train(**first)
    first["scaler"].scale(torch.ones(1))
    first["scaler"].update(8.0)
    run.save(3, **first)
    train(**first)
    run.restore(**second)
    train(**second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())
    assert second["scaler"].get_scale() == 8


def test_random_states_come_back(run):
    generators = {"a": np.random.default_rng(), "b": torch.Generator(), "c": random.Random()}

    def draw():
        own = [
            generators["a"].random(),
            torch.rand(1, generator=generators["b"]).item(),
            generators["c"].random(),
        ]
        return [random.gauss(0, 1), np.random.randn(), torch.randn(1).item(), *own]

    draw()  # leaves a cached normal number behind
    run.save(1, **generators)
    expected = draw()
    run.restore(**generators)
    assert draw() == expected


@pytest.mark.parametrize(
    ("things", "message"),
    [
        ({"extra": {"hooks": [print]}}, r"extra\.hooks\.0: "),
        ({"epoch": 3}, r"epoch: .* no state_dict"),
        ({"model": nn.LazyLinear(2)}, r"model\.weight: .*no values yet"),
        ({"extra": {"names": np.array(["a"])}}, r"extra\.names: "),
        ({"../up": {}}, "file's name"),
        ({"net": {}, "Net": {}}, "letter case"),
    ],
)
def test_a_save_that_is_refused_writes_nothing(run, things, message):
    with pytest.raises(UsageError, match=message):
        run.save(1, **things)
    assert not list(run.path.glob("saves/*"))


DAMAGE = {
    "tensor bit": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "structure bit": lambda folder: flip_a_bit(folder / "model.state.json", 3),
    "cut off": lambda folder: (folder / "model.safetensors").write_bytes(b""),
    "lost file": lambda folder: (folder / "model.safetensors").unlink(),
    "lost manifest": lambda folder: (folder / "manifest.json").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_bytes(b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_save_gives_way_to_the_one_before(run, damage):
    for step in (1, 2):
        run.log("train", step, loss=step)
        run.save(step, model={"w": np.full(4, step)})
    DAMAGE[damage](save_folder(run, 2))
    model = {}
    with pytest.warns(LoadstoneWarning, match="step 2 is damaged, so that of step 1 is used"):
        assert run.restore(model=model) == 1
    assert model["w"][0] == 1 and run.history("train")["loss"] == [1]
    with pytest.warns(LoadstoneWarning):
        assert run.state_dict()["w"][0] == 1
    with pytest.raises(FormatError, match="step 2 is damaged"):
        run.restore(2, model=model)
    DAMAGE[damage](save_folder(run, 1))
    with pytest.raises(FormatError, match="every save is damaged"):
        run.restore(model=model)


@pytest.mark.filterwarnings("ignore::loadstone.errors.LoadstoneWarning")
def test_no_flipped_bit_in_a_save_gives_a_wrong_state(run):
    run.save(1, model={"w": np.arange(3)})
    run.save(2, model={"w": np.arange(3) * 2})
    chance = random.Random(0)
    for file in save_folder(run, 2).iterdir():
        size = file.stat().st_size
        for at in chance.sample(range(size), 150 if file.name == "manifest.json" else 10):
            flip_a_bit(file, at)
            model = {}
            step = Run.open(run.path).restore(model=model)
            assert model["w"].tolist() == [0, step, 2 * step]
            assert step == 1 or file.name == "manifest.json"
            flip_a_bit(file, at)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: nn.Linear(4, 3),
            r"model\.weight: expected float32 of shape \(3, 4\), found float32 of shape \(2, 4\)",
        ),
        (lambda: nn.Linear(4, 2).half(), r"model\.bias: expected float16 .*found float32"),
        (lambda: nn.Linear(4, 2, bias=False), r"model\.bias: expected no such key, found float32"),
        (
            lambda: nn.DataParallel(nn.Linear(4, 2)),
            r"(?s)model\.module\.weight: .*found no such key.*wrapper",
        ),
    ],
)
def test_a_mismatch_names_the_key_and_changes_nothing(run, other, message):
    run.save(1, extra={"epoch": 1}, model=nn.Linear(4, 2))
    model, extra = other(), {"epoch": 0}
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(MismatchError, match=message):
        run.restore(extra=extra, model=model)
    assert_same(dict(model.state_dict()), before)
    assert extra == {"epoch": 0}


def test_an_optimizer_of_another_kind_or_size_is_refused(run):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    run.save(1, optimizer=optimizer)
    for other, message in [
        (torch.optim.SGD(model.parameters()), "expected the state of SGD, found that of Adam"),
        (torch.optim.Adam([model.bias]), r"param_groups\.0\.params: expected 1 of them, found 2"),
        (torch.optim.Adam(nn.Linear(5, 2).parameters()), r"state\.0\.exp_avg: expected the shape \(2, 5\)"),
    ]:
        with pytest.raises(MismatchError, match=message):
            run.restore(optimizer=other)


def test_a_thing_that_refuses_its_state_leaves_the_others_as_they_were(run):
    from loadstone import Loader

    run.save(1, model=nn.Linear(1, 1), extra={"epoch": 1}, loader=Loader(range(10), batch_size=2))
    model, extra = nn.Linear(1, 1), {"epoch": 0}
    weight = model.weight.item()
    with pytest.raises(MismatchError, match=r"loader refused .* 10 samples"):
        run.restore(model=model, extra=extra, loader=Loader(range(12), batch_size=2))
    assert (model.weight.item(), extra) == (weight, {"epoch": 0})


def test_asking_for_what_is_not_there_lists_what_is(run):
    with pytest.raises(UsageError, match="no save yet"):
        run.restore()
    run.save(5, model={})
    with pytest.raises(UsageError, match=r"step 4 has no save.*step 5"):
        run.restore(4)
    with pytest.raises(MismatchError, match="'net', found 'model'"):
        run.restore(net={})
    with pytest.raises(UsageError, match="Pass the model"):
        run.restore(model=nn.Linear(1, 1).state_dict())


@pytest.mark.parametrize("log_first", [True, False])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [10, 20, 30, 40, 50, 60]),
        ({"keep_last": 2}, [50, 60]),
        ({"keep_last": 2, "keep_best": "validation/loss"}, [30, 50, 60]),
        ({"keep_best": "validation/loss", "mode": "max"}, [20, 60]),
    ],
)
def test_retention_keeps_the_last_and_the_best_across_processes(tmp_path, options, kept, log_first):
    path = Run.create(tmp_path, **options).path
    for step, loss in zip(range(10, 70, 10), [math.nan, 9, 1, 1, 5, 4], strict=True):
        run = Run.open(path)
        if log_first:
            run.log("validation", step, loss=loss)
        run.save(step)
        if not log_first:
            run.log("validation", step, loss=loss)
    assert run.steps == kept
    assert "keep_best" not in options or run.best_step == kept[0]


def test_the_best_save_can_come_from_predictions_that_count_epochs(tmp_path):
    run = Run.create(tmp_path, keep_best="accuracy")
    for epoch, predicted in enumerate([[0, 0], [1, 1], [1, 0], [1, 0]]):
        run.log_predictions("validation", epoch, [1, 1], predicted)
        run.save(100 * epoch + 100)
    assert run.steps == [200, 400]


def test_the_best_step_means_the_save_that_restore_takes(tmp_path):
    run = Run.create(tmp_path, keep_last=5, keep_best="accuracy")
    for step, accuracy in [(1, 0.5), (2, 0.9)]:
        run.log("validation", step, accuracy=accuracy)
        run.save(step)
    run.save(2)
    assert run.best_step == 2
    run.restore(1)
    run.log("validation", 2, accuracy=0.1)
    run.save(2)
    assert run.best_step == 1


def test_a_misspelt_metric_warns_and_removes_nothing(tmp_path):
    run = Run.create(tmp_path, keep_best="validation/acuracy", mode="max")
    run.save(1)
    run.log("validation", 2, accuracy=1)
    with pytest.warns(LoadstoneWarning, match="has only accuracy"):
        run.save(2)
    assert run.steps == [1, 2]


def test_a_damaged_save_does_not_push_out_a_sound_one(tmp_path):
    run = Run.create(tmp_path, keep_last=2)
    run.save(1)
    run.save(2)
    flip_a_bit(save_folder(run, 2) / "random-state.safetensors")
    with pytest.warns(LoadstoneWarning):
        run.restore()
    run.save(2)
    assert run.restore() == 2 and run.restore(1) == 1


def test_a_folder_of_version_1_reads_without_torch():
    code = """
import sys
sys.modules["torch"] = None
from loadstone import Run
run = Run.open(sys.argv[1])
print(run.settings, run.history("train"), run.predictions("validation").classes, run.restore())
print(run.state_dict()["weight"].tolist(), run.state_dict("optimizer")["param_groups"][0]["betas"])
"""
    result = run_python("-c", code, SAMPLE)
    assert result.stdout.splitlines() == [
        "{'lr': 0.5, 'clip': inf} {'loss': [1.0, 0.5]} ['cat', 'dog'] 2",
        "[[1.0, 2.0]] (0.9, 0.999)",
    ], result.stderr


@pytest.mark.parametrize("manifest", ["manifest.json", "saves/*-step-2/manifest.json"])
def test_a_newer_version_is_refused_and_not_taken_for_damage(tmp_path, manifest):
    path = Path(shutil.copytree(SAMPLE, tmp_path / "run"))
    file = next(path.glob(manifest))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 4}))
    with pytest.raises(FormatError, match=r"version 4.*Upgrade loadstone"):
        Run.open(path).restore()


def test_parameters_in_a_dict_stay_those_that_the_optimizer_trains(run):
    def build():
        free = {"scale": nn.Parameter(torch.ones(2)), "layers": [{"w": torch.ones(3, requires_grad=True)}]}
        return free, torch.optim.Adam([free["scale"], free["layers"][0]["w"]], lr=0.1)

    def train(free, optimizer):
        optimizer.zero_grad()
        (free["scale"].square().sum() * free["layers"][0]["w"].sum()).backward()
        optimizer.step()
        return free["scale"].tolist(), free["layers"][0]["w"].tolist()

    (free, optimizer), (resumed, its_optimizer) = build(), build()
    train(free, optimizer)
    run.save(1, free=free, optimizer=optimizer)
    run.restore(free=resumed, optimizer=its_optimizer)
    assert train(resumed, its_optimizer) == train(free, optimizer)
    with pytest.raises(MismatchError, match=r"free\.scale: expected float32 of shape \(4, 2\), found"):
        run.restore(free={"scale": nn.Parameter(torch.ones(4, 2))})


def test_other_tensors_in_a_dict_are_replaced_and_not_written_to(run):
    run.save(1, kept={"best": torch.zeros(2)})
    kept = {"best": (shared_with_a_model := torch.ones(2))}
    run.restore(kept=kept)
    assert kept["best"].tolist() == [0, 0] and shared_with_a_model.tolist() == [1, 1]


def test_the_step_may_be_a_keyword_and_a_thing_may_be_none(run):
    for step in (1, 2):
        run.save(step, progress={"epoch": step}, scheduler=None)
    progress = {}
    assert run.restore(step=1, progress=progress, scheduler=None) == 1 and progress == {"epoch": 1}
    assert run.restore(step=None, progress=progress) == 2 and progress == {"epoch": 2}


def test_a_schedulers_last_rate_is_logged_as_it_comes(run):
    scheduler = schedulers.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.5), 1)
    run.log("train", 1, learning_rate=scheduler.get_last_lr())
    assert run.history("train")["learning_rate"] == [0.5]
    run.log("train", 2, learning_rate=[0.5, 0.1], grad_norm=None)
    assert run.history("train") == {"learning_rate": [0.5, 0.5], "learning_rate_1": [0.1]}
    with pytest.raises(UsageError, match="would be logged as lr_1, which is taken"):
        run.log("train", 3, lr=[0.5, 0.1], lr_1=2)


class WarmUp(schedulers.LRScheduler):
    """As the popular ones are written: the inherited state holds the inner scheduler itself."""

    def __init__(self, optimizer):
        self.after = schedulers.CosineAnnealingLR(optimizer, 9)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [0.01]
        self.after.step()
        return self.after.get_last_lr()


def test_objects_inside_a_state_or_a_dict_are_restored_in_place(run):
    def build(width=2):
        nets = (nn.Linear(2, width), nn.Linear(width, 1))
        optimizer = torch.optim.Adam(nn.ModuleList(nets).parameters(), lr=0.1)
        return {"parts": {"nets": nets, "optimizers": [optimizer]}, "scheduler": WarmUp(optimizer)}

    def train(parts, scheduler):
        for _ in range(3):
            parts["optimizers"][0].zero_grad()
            (loss := nn.Sequential(*parts["nets"])(torch.ones(2)).square()).backward()
            parts["optimizers"][0].step()
            scheduler.step()
        return loss.item(), scheduler.get_last_lr()

    first, resumed = build(), build()
    train(**first)
    run.save(3, **first)
    run.restore(**resumed)
    assert train(**resumed) == train(**first)
    with pytest.raises(MismatchError, match=r"parts\.nets\.0\.weight: expected float32 of shape \(3, 2\)"):
        run.restore(**build(width=3))
    with pytest.raises(MismatchError, match=r"parts\.critic: expected .*Linear, found no such key"):
        run.restore(parts={"critic": nn.Linear(1, 1)})


def test_a_defaultdict_goes_on_making_values(tmp_path):
    def fresh():
        return {"losses": defaultdict(lambda: defaultdict(list))}

    saved, restored = fresh(), fresh()
    saved["losses"]["train"]["a"].append(1)
    run = Run.create(tmp_path)
    run.save(1, progress=saved)
    run.restore(progress=restored)
    restored["losses"]["train"]["b"].append(2)
    restored["losses"]["test"]["a"].append(3)
    assert restored == {"losses": {"train": {"a": [1], "b": [2]}, "test": {"a": [3]}}}
