"""What the manual of the last release shows of Python keeps working. surface.toml lists it."""

import builtins
import inspect
import pkgutil
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest

import loadstone
from tests.released.surface_inputs import chat_about, gif, write_inputs
from tests.support import run_python

PINNED = tomllib.loads(Path(__file__).with_name("surface.toml").read_text(encoding="utf-8"))
Parameter = inspect.Parameter
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def public(path):
    """What `from module import name` gives."""
    module, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{name}") if module else getattr(builtins, name)


SAVED_OPTIONS = ("crop", "pad", "stretch", "overflow", "last_turn_only", "control_tokens", "fast_jpeg")


def parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"Limits": loadstone.Limits}))


def as_callers_see(parameter):
    is_named = parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    # By repr, since 0 == False and 1 == 1.0.
    return parameter.name if is_named else "", parameter.kind.name, repr(parameter.default)


def assert_compatible(released, current):
    """`current` may add optional parameters, but none before a released positional one."""
    old = [as_callers_see(parameter) for parameter in released.parameters.values()]
    new = [as_callers_see(parameter) for parameter in current.parameters.values()]
    count = sum(parameter.kind in POSITIONAL for parameter in released.parameters.values())
    if "pixel_dtype" in released.parameters:  # None now leaves these to a saved folder, or else as they were.
        old = [(*each[:2], "None") if each[0] in SAVED_OPTIONS else each for each in old]
    assert new[:count] == old[:count]
    assert [parameter for parameter in new[count:] if parameter in old[count:]] == old[count:]
    for parameter in list(current.parameters.values())[count:]:
        is_optional = parameter.default is not Parameter.empty or parameter.kind in VARIADIC
        assert is_optional or as_callers_see(parameter) in old, f"{parameter.name} is new and required"


def checkpoint_objects(root):
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch deprecates making quantized tensors
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
        torch.save({"quantized": quantized, "sparse": torch.eye(2).to_sparse()}, root / "kinds.pt")
    kinds, checkpoint = loadstone.load(root / "kinds.pt"), loadstone.open(root / "kinds.pt")
    stub = loadstone.load(b"\x80\x02clost\nNet\nK\x01\x85R.")
    report = loadstone.scan(root / "checkpoints/custom.pkl")
    difference = loadstone.diff(*[root / "checkpoints/weights.pkl"] * 2, select=("model", "ema"))
    return {
        "the result of diff": difference,
        "a change": difference.changed["weight"],
        "loadstone.Checkpoint": checkpoint,
        "loadstone.Tensor": checkpoint.tensors["quantized"],
        "loadstone.Stub": stub,
        "loadstone.guard": loadstone.guard(),
        "loadstone.Limits": loadstone.Limits(),
        "a quantized array": kinds["quantized"],
        "a quantization": kinds["quantized"].quantization,
        "a sparse tensor": kinds["sparse"],
        "the result of describe": loadstone.describe(stub),
        "the result of convert": loadstone.convert(root / "checkpoints/weights.pkl", root / "a.safetensors"),
        "the result of scan": report,
        "a finding": report.findings[0],
    }


def run_and_dataset_objects(root):
    from loadstone.interop import ray, torchvision

    run = loadstone.Run.open(root / "runs/fast", keep_best="validation/accuracy")
    images, labels = root / "idx/train-images-idx3-ubyte.gz", root / "idx/train-labels-idx1-ubyte.gz"
    dataset = loadstone.datasets.open_idx(images, labels)
    for split in ("images-idx3", "labels-idx1"):
        original = root / f"idx/train-{split}-ubyte.gz"
        (root / f"idx/emnist-digits-train-{split}-ubyte.gz").write_bytes(original.read_bytes())
    (root / "idx/qmnist-train-images-idx3-ubyte.gz").write_bytes(images.read_bytes())
    loadstone.write_idx(root / "idx/qmnist-train-labels-idx2-int.gz", np.zeros((4, 8), np.int32))
    drop_ins = {"MNIST": (), "FashionMNIST": (), "KMNIST": (), "EMNIST": ("digits",), "QMNIST": ()}
    return {
        "loadstone.Run": run,
        "loadstone.runs.History": run.history("validation"),
        "loadstone.runs.Predictions": run.predictions("validation"),
        "loadstone.datasets.Dataset": dataset,
        "a normalized dataset": dataset.normalized(),
        "loadstone.datasets.File": loadstone.datasets.File("images.gz", sha256="0" * 64),
        "loadstone.Loader": loadstone.Loader(range(4), batch_size=2),
        "loadstone.loading.Sampler": public("loadstone.loading.Sampler")(range(4)),
        "loadstone.interop.ray.RayEngine": ray.RayEngine(),
        **{
            f"loadstone.interop.torchvision.{name}": getattr(torchvision, name)(
                root / "idx", *arguments, verify=False
            )
            for name, arguments in drop_ins.items()
        },
    }


def chat_objects(root):
    from loadstone.chat import data
    from loadstone.chat.errors import TooLongError

    processor = loadstone.Processor.from_pretrained(root / "model", max_length=256)
    messages = chat_about({"type": "image", "image": root / "photo.png"})
    plan = processor.plan(messages, train=True)
    with pytest.raises(TooLongError) as too_long:
        processor.plan(messages, max_length=2)
    checked = data.check(root / "chats.jsonl", processor, workers=1)
    written = data.prepare(root / "chats.jsonl", processor, root / "prepared", skip_bad=True, workers=1)
    prepared = loadstone.PreparedDataset(root / "prepared", processor)
    (root / "clean.jsonl").write_bytes((root / "chats.jsonl").read_bytes().splitlines()[0])
    return {
        "loadstone.Processor": processor,
        "loadstone.chat.plan.Plan": plan,
        "loadstone.chat.plan.MediumPlan": plan.media[0],
        "loadstone.chat.resized.Resized": processor.resize(plan),
        "loadstone.chat.errors.TooLongError": too_long.value,
        "loadstone.ChatDataset": loadstone.ChatDataset(root / "clean.jsonl", processor),
        "loadstone.PreparedDataset": prepared,
        "loadstone.chat.data.View": prepared.select([0]),
        "loadstone.chat.plan.Box": plan.media[0].read_boxes("<|box_start|>(1,2),(300,400)<|box_end|>")[0],
        "loadstone.chat.data.PackedDataset": data.PackedDataset(prepared),
        "loadstone.chat.data.GroupedDataset": data.GroupedDataset(prepared, group_size=1),
        "loadstone.chat.data.CheckReport": checked,
        "loadstone.chat.data.Problem": checked.problems[0],
        "loadstone.chat.data.PrepareReport": written,
        "loadstone.media.Clip": loadstone.media.read_video(gif()),
    }


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """A real object of each public kind, since many attributes exist only on an instance."""
    root = write_inputs(tmp_path_factory.mktemp("surface"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADSTONE_HOME", str(root / "home"))
        made = checkpoint_objects(root) | run_and_dataset_objects(root) | chat_objects(root)
    with made["loadstone.Checkpoint"]:
        yield made


@pytest.mark.parametrize("module", PINNED["modules"])
def test_a_module_keeps_its_names(module):
    imported = pkgutil.resolve_name(f"{module}:")
    assert [name for name in PINNED["modules"][module] if not hasattr(imported, name)] == []


def test_a_bare_import_reaches_the_modules_that_the_manual_uses_that_way():
    result = run_python("-c", "import loadstone as l; l.errors.UntrustedError, l.datasets.load, l.media.Clip")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("path", PINNED["calls"])
def test_a_function_or_constructor_keeps_its_parameters(path):
    assert_compatible(parsed(PINNED["calls"][path]), inspect.signature(public(path)))


@pytest.mark.parametrize("kind", PINNED["objects"])
@pytest.mark.filterwarnings("ignore:.* has been renamed")  # as torchvision's old names do
def test_an_object_keeps_its_attributes(objects, kind):
    if kind.startswith("loadstone."):
        assert isinstance(objects[kind], public(kind))
    names = PINNED["objects"][kind].get("attributes", [])
    assert [name for name in names if not hasattr(objects[kind], name)] == []
    assert [name for name in names if inspect.ismethod(getattr(objects[kind], name))] == [
        name for name in names if name.startswith("__")
    ]


@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, method) for kind, pinned in PINNED["objects"].items() for method in pinned.get("methods", {})],
)
def test_a_method_keeps_its_parameters(objects, kind, method):
    released = parsed(PINNED["objects"][kind]["methods"][method])
    assert_compatible(released, inspect.signature(getattr(objects[kind], method)))


@pytest.mark.parametrize("path", PINNED["class_methods"])
def test_a_class_method_needs_no_instance(path):
    owner, _, method = path.rpartition(".")
    current = inspect.signature(getattr(public(owner), method))
    assert_compatible(parsed(PINNED["class_methods"][path]), current)


@pytest.mark.parametrize("path", PINNED["bases"])
def test_a_class_keeps_its_bases(path):
    assert [base for base in PINNED["bases"][path] if not issubclass(public(path), public(base))] == []


@pytest.mark.parametrize("path", PINNED["aliases"])
def test_two_paths_give_one_object(path):
    assert public(path) is public(PINNED["aliases"][path])


def dicts_of(objects):
    processor, packed = objects["loadstone.Processor"], objects["loadstone.chat.data.PackedDataset"]
    sample = objects["loadstone.ChatDataset"][0]
    return {
        "a loader's state": objects["loadstone.Loader"].state_dict(),
        "a dataset's sample": objects["loadstone.datasets.Dataset"][0],
        "a processor's options": processor.options,
        "a chat": objects["loadstone.ChatDataset"].chat(0),
        "a chat's sample": sample,
        "a batch of chats": processor.collate([sample], positions=True),
        "a packed batch": packed.collator(framework="numpy")([packed[0]]),
        "a check's summary": objects["loadstone.chat.data.CheckReport"].summary(),
    }


@pytest.mark.parametrize("kind", PINNED["keys"])
def test_a_dict_keeps_its_keys(objects, kind):
    assert set(PINNED["keys"][kind]) - set(dicts_of(objects)[kind]) == set()


@pytest.mark.filterwarnings("ignore:.*does not read the variable 'add_vision_id'")
@pytest.mark.parametrize("option", PINNED["call_options"])
def test_a_call_of_the_processor_keeps_its_options(objects, option):
    processor, messages = objects["loadstone.Processor"], [{"role": "user", "content": "Hello."}]
    for value in (None, PINNED["call_options"][option]):
        options = {option: value}
        assert processor.plan(messages, **options).length == len(processor(messages, **options)["input_ids"])


@pytest.mark.parametrize(
    ("kind", "option"), [(kind, option) for kind, options in PINNED["parts"].items() for option in options]
)
def test_a_part_of_a_message_keeps_its_options(objects, kind, option):
    processor, part = objects["loadstone.Processor"], {"type": kind, kind: gif()}
    assert processor.plan(chat_about(part | {option: PINNED["parts"][kind][option]})).media[0].kind == kind
    # A part may hold keys of the user's own, so only a refusal shows that the option is read.
    with pytest.raises(loadstone.errors.UsageError):
        processor.plan(chat_about(part | {option: "nonsense"}))


@pytest.mark.parametrize("current", ["a, b=1, *, c=0, d=2, new=3", "a, b=1, new=3, *, c=0, newer=4, d=2"])
def test_an_added_option_is_compatible(current):
    assert_compatible(parsed("a, b=1, *, c=0, d=2"), parsed(current))


@pytest.mark.parametrize(
    "current",
    [
        "a, b=1, *, c=0",
        "x, b=1, *, c=0, d=2",
        "a, b=1, *, d=2, c=0",
        "a, b=1, *, c=False, d=2",
        "a, *, b=1, c=0, d=2",
        "a, /, b=1, *, c=0, d=2",
        "a, new=3, b=1, *, c=0, d=2",
        "a, b=1, *, c=0, d=2, new",
    ],
)
def test_any_other_change_is_not(current):
    with pytest.raises(AssertionError):
        assert_compatible(parsed("a, b=1, *, c=0, d=2"), parsed(current))
