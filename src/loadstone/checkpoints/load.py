"""Loading: describe the file, check it against the caller's trust, then build it."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from loadstone.checkpoints.formats.trainers.one_shard import find_shard
from loadstone.checkpoints.reader import BUILDERS, CheckpointReader
from loadstone.checkpoints.security.policy import Policy, Resolver, Trust, refuse_untrusted
from loadstone.checkpoints.security.trusted import TrustedObjects, ask_resolver
from loadstone.checkpoints.weights.paths import TensorGraph
from loadstone.checkpoints.weights.selection import Weights
from loadstone.errors import warn
from loadstone.io.locations import StorageOptions
from loadstone.io.sources import Source, as_source
from loadstone.limits import Limits
from loadstone.tensors.factory import NumpyFactory
from loadstone.tensors.frameworks import Framework, check_framework, torch_device
from loadstone.tensors.memory import Memory
from loadstone.tensors.torch_factory import factory_for


def load(
    source: Source,
    *,
    framework: Framework = "numpy",
    device: Any = None,
    mmap: bool = False,
    verify: bool = True,
    allow_partial: bool = False,
    world_size: int | None = None,
    rename: Mapping[str, str] | None = None,
    trust: Trust = (),
    resolve: Resolver | None = None,
    strict: bool = False,
    limits: Limits = Limits(),
    storage_options: StorageOptions | None = None,
) -> Any:
    """Read a checkpoint or pickle without running anything that it names.

    Args:
        source: A file, a model's or a trainer's folder, a URI, bytes, or a binary file.
        framework: "numpy" or "torch", for the tensors.
        device: Where torch tensors go. By default the CPU, wherever they were saved from. They pass
            through a small buffer, with no whole copy on the host.
        mmap: Map the file copy-on-write instead of reading it.
        verify: Check zip checksums. A mapped file skips them.
        allow_partial: Also take one shard of a checkpoint, and weights that are empty or meta.
        world_size: How many ranks wrote the folder, for per-rank safetensors files that do not show it.
        rename: Old dotted names of modules or classes, and their new ones. It applies before trust.
        trust: Names, classes and presets such as "torch.nn" that are really built. Their code runs.
        resolve: Called as `resolve(module, name)` for any other name. It gives an object, or None.
        strict: Refuse a file that would give a stand-in, before anything is built.
        limits: Bounds on the work that the input can cause.
        storage_options: The settings and credentials for a URI.

    Returns:
        What was saved. An object of a class that is not trusted comes as an inert `Stub`.

    Raises:
        UntrustedError: With `strict`, the file names code that is not trusted.
        UsageError: It holds only a part of a model.
        FormatError: The content is damaged, cut off or not a checkpoint.
        LimitError: It goes past `limits`.
        FileError: It is missing or cannot be read.
        DownloadError: A transfer failed, or the remote file changed.
    """
    check_framework(framework)
    target = torch_device(device, framework)
    policy = Policy(trust)
    reader = CheckpointReader(as_source(source, storage_options), rename, limits)
    memory = Memory(mmap=mmap, verify=verify, readers=reader.parallel_reads)

    def check(tree: Any) -> None:
        reader.check_files(world_size)
        if not allow_partial:
            _refuse_partial(reader, tree, policy)
        if not verify:
            reader.use_checksums(False)

    factory = partial(factory_for, framework, memory, target)
    return build(reader, factory, policy, resolve, strict=strict, framework=framework, check=check)


def _refuse_partial(reader: CheckpointReader, tree: Any, policy: Policy) -> None:
    container, context = reader.container, reader.context
    # Finding the weights takes a walk over the whole file, so it waits for a sign that it is needed.
    has_valueless = any(tensor._storage is None or tensor.shape == (0,) for tensor in context.tensors)
    if has_valueless or container.incomplete or find_shard(container, context, tree):
        graph = TensorGraph(reader.name, tree)
        names = (name for name in context.uses.mentions if name.startswith("torch.distributed."))
        weights = Weights(graph, [("", graph.roots[0])], container, context)
        weights.refuse_partial(builds_shards=any(map(policy.covers, names)))


def build(
    reader: CheckpointReader,
    new_factory: Callable[[], NumpyFactory],
    policy: Policy,
    resolve: Resolver | None,
    *,
    strict: bool,
    framework: str,
    check: Callable[[Any], None] = lambda tree: None,
) -> Any:
    """`check` sees the description, before anything is imported or read."""
    with closing(reader.container) as container:
        tree = reader.describe()
        check(tree)
        context = reader.context
        resolved = ask_resolver(resolve, policy, context.uses.mentions)
        if strict:
            refuse_untrusted(reader.name, context.uses, lambda n: policy.covers(n) or n in resolved)
        built = context.names_built()
        names = [*context.uses.mentions, *(name for name in built if BUILDERS[name].yields_to_trust)]
        covered = [name for name in names if policy.covers(name)]
        trusted = TrustedObjects(reader.name, policy, covered, resolved, framework)
        names_torch = any(name.startswith("torch.") for name in built)
        # A pickle of plain values and NumPy arrays is already whole.
        if context.tensors or container.storages or trusted.objects or names_torch:
            keys = context.tensors_as_keys
            factory = new_factory()
            factory.used_as_keys = {serial for serial, tensor in enumerate(context.tensors) if tensor in keys}
            del tree
            with reader.read_ahead():
                with reader.checksums_deferred():
                    factory.preload(container.storages.values())
                tree = reader.build(factory, trusted if trusted.objects else None)
        reader.finish()
    for message in trusted.warnings.values():
        warn(message)
    return tree
