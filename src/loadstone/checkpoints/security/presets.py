"""Named sets of the names in a library's stock output. They are lists, so that a scan imports nothing."""

from dataclasses import dataclass

_TORCH_LAYERS = {
    "activation": """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
        LogSoftmax Mish MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax
        Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold""",
    "adaptive": "AdaptiveLogSoftmaxWithLoss",
    "batchnorm": """BatchNorm1d BatchNorm2d BatchNorm3d LazyBatchNorm1d LazyBatchNorm2d LazyBatchNorm3d
        SyncBatchNorm""",
    "channelshuffle": "ChannelShuffle",
    "container": "Container ModuleDict ModuleList ParameterDict ParameterList Sequential",
    "conv": """Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d LazyConv1d
        LazyConv2d LazyConv3d LazyConvTranspose1d LazyConvTranspose2d LazyConvTranspose3d""",
    "distance": "CosineSimilarity PairwiseDistance",
    "dropout": "AlphaDropout Dropout Dropout1d Dropout2d Dropout3d FeatureAlphaDropout",
    "flatten": "Flatten Unflatten",
    "fold": "Fold Unfold",
    "instancenorm": """InstanceNorm1d InstanceNorm2d InstanceNorm3d LazyInstanceNorm1d LazyInstanceNorm2d
        LazyInstanceNorm3d""",
    "linear": "Bilinear Identity LazyLinear Linear NonDynamicallyQuantizableLinear",
    "loss": """BCELoss BCEWithLogitsLoss CTCLoss CosineEmbeddingLoss CrossEntropyLoss GaussianNLLLoss
        HingeEmbeddingLoss HuberLoss KLDivLoss L1Loss LinearCrossEntropyLoss MSELoss
        MarginRankingLoss MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss NLLLoss
        NLLLoss2d PoissonNLLLoss SmoothL1Loss SoftMarginLoss TripletMarginLoss
        TripletMarginWithDistanceLoss""",
    "module": "Module",
    "normalization": "CrossMapLRN2d GroupNorm LayerNorm LocalResponseNorm RMSNorm",
    "padding": """CircularPad1d CircularPad2d CircularPad3d ConstantPad1d ConstantPad2d ConstantPad3d
        ReflectionPad1d ReflectionPad2d ReflectionPad3d ReplicationPad1d ReplicationPad2d
        ReplicationPad3d ZeroPad1d ZeroPad2d ZeroPad3d""",
    "pixelshuffle": "PixelShuffle PixelUnshuffle",
    "pooling": """AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d
        AdaptiveMaxPool2d AdaptiveMaxPool3d AvgPool1d AvgPool2d AvgPool3d FractionalMaxPool2d
        FractionalMaxPool3d LPPool1d LPPool2d LPPool3d MaxPool1d MaxPool2d MaxPool3d MaxUnpool1d
        MaxUnpool2d MaxUnpool3d""",
    "rnn": "GRU GRUCell LSTM LSTMCell RNN RNNBase RNNCell RNNCellBase",
    "sparse": "Embedding EmbeddingBag",
    "transformer": """Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
        TransformerEncoderLayer""",
    "upsampling": "Upsample UpsamplingBilinear2d UpsamplingNearest2d",
}
# Stock layers hold these as hooks, activations and wrappers.
_TORCH_HELPERS = """torch.nn.parallel.data_parallel.DataParallel torch.nn.modules.module._WrappedHook
    torch.nn.utils.weight_norm.WeightNorm torch.nn.utils.spectral_norm.SpectralNorm
    torch.nn.utils.spectral_norm.SpectralNormStateDictHook
    torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook torch.nn.functional.relu
    torch.nn.functional.gelu torch.nn.functional.silu torch._C._nn.gelu"""

TORCH_NN = frozenset(
    [f"torch.nn.modules.{module}.{name}" for module, names in _TORCH_LAYERS.items() for name in names.split()]
    + _TORCH_HELPERS.split()
)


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
    "torch.nn": Preset(TORCH_NN),
    "torch.distributed": _DISTRIBUTED,
    "transformers": _TRANSFORMERS,
    "trl": Preset(_TRANSFORMERS.restored | _names(_TRL_CONFIGS), _TRANSFORMERS.called),
    "lightning": _LIGHTNING,
    "deepspeed": _DEEPSPEED,
}


def preset_with(name: str) -> str | None:
    return next((preset for preset, names in PRESETS.items() if name in names), None)
