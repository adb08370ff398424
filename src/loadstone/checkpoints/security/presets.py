"""Named sets of the names in a library's stock output. They are lists, so that a scan imports nothing."""

from dataclasses import dataclass

from loadstone.checkpoints.security import torch_nn


@dataclass(frozen=True)
class Preset:
    restored: frozenset[str]
    """A file may mention these and restore their instances, but not call them."""
    called: frozenset[str] = frozenset()
    """Enums, whose members are pickled as calls."""
    scripts: frozenset[str] = frozenset()
    """The Python files that the library copies into its output, and that no loader imports by itself."""

    def __contains__(self, name: str) -> bool:
        return name in self.restored or name in self.called


def _names(by_module: dict[str, str]) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for module, names in by_module.items() for name in names.split())


_TRANSFORMERS = Preset(
    _names(
        {
            "transformers.training_args": "TrainingArguments",
            "transformers.training_args_seq2seq": "Seq2SeqTrainingArguments",
            "transformers.trainer_pt_utils": "AcceleratorConfig",
            "transformers.generation.configuration_utils": "GenerationConfig",
            "transformers.integrations.deepspeed": "HfDeepSpeedConfig HfTrainerDeepSpeedConfig",
            "accelerate.state": "PartialState",
            "accelerate.parallelism_config": "ParallelismConfig",
            "accelerate.utils.dataclasses": "DeepSpeedPlugin",
            "accelerate.utils.deepspeed": "HfDeepSpeedConfig",
        }
    ),
    _names(
        {
            "transformers.trainer_utils": """FSDPOption HubStrategy IntervalStrategy SaveStrategy
                SchedulerType""",
            "transformers.training_args": "OptimizerNames",
            "transformers.debug_utils": "DebugOption",
            "accelerate.utils.dataclasses": "DistributedType",
        }
    ),
)
_TRL_CONFIGS = {
    f"trl.trainer.{method.lower()}_config": f"{method}Config"
    for method in ("DPO", "GRPO", "KTO", "RLOO", "Reward", "SFT")
}
# Hydra's configs are omegaconf's classes.
_LIGHTNING = Preset(
    _names(
        {
            "omegaconf.base": "ContainerMetadata Metadata UnionNode",
            "omegaconf.dictconfig": "DictConfig",
            "omegaconf.listconfig": "ListConfig",
            "omegaconf.tupleconfig": "TupleConfig",
            "omegaconf.nodes": """AnyNode BooleanNode BytesNode EnumNode FloatNode IntegerNode LiteralNode
                NoneNode PathNode StringNode""",
            "typing": "Any",
            "lightning.fabric.utilities.data": "AttributeDict",
            "lightning_fabric.utilities.data": "AttributeDict",
        }
    )
)
_DISTRIBUTED = Preset(
    _names(
        {
            "torch.distributed.checkpoint.filesystem": "_StorageInfo",
            "torch.distributed.checkpoint.metadata": """BytesStorageMetadata ChunkStorageMetadata Metadata
                MetadataIndex StorageMeta TensorProperties TensorStorageMetadata""",
            "torch.distributed._mesh_layout": "_FlatLayout _MeshLayout",
            "torch.distributed.device_mesh": "DeviceMesh",
            "torch.distributed.remote_device": "_remote_device",
            "torch.distributed.tensor": "DTensor",
            "torch.distributed.tensor._dtensor_spec": "DTensorSpec ShardOrderEntry TensorMeta",
            "torch.distributed.tensor.placement_types": "Partial Replicate Shard _StridedShard",
            "torch.distributed._shard.metadata": "ShardMetadata",
            "torch.distributed._shard.sharded_tensor.api": "ShardedTensor ShardedTensor.ProcessGroupState",
            "torch.distributed._shard.sharded_tensor.metadata": "ShardedTensorMetadata TensorProperties",
            "torch.distributed._shard.sharded_tensor.shard": "Shard",
            "torch.distributed._shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
        }
    ),
    _names(
        {
            "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
            "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING",
        }
    ),
)
_DEEPSPEED = Preset(
    _names(
        {
            "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaler",
            "deepspeed.utils.tensor_fragment": "fragment_address",
        }
    ),
    _names({"deepspeed.runtime.zero.config": "ZeroStageEnum"}),
    frozenset({"zero_to_fp32"}),
)

PRESETS = {
    "torch.nn": Preset(torch_nn.NAMES),
    "torch.distributed": _DISTRIBUTED,
    "transformers": _TRANSFORMERS,
    "trl": Preset(_TRANSFORMERS.restored | _names(_TRL_CONFIGS), _TRANSFORMERS.called),
    "lightning": _LIGHTNING,
    "deepspeed": _DEEPSPEED,
}


def preset_with(name: str) -> str | None:
    return next((preset for preset, names in PRESETS.items() if name in names), None)
