"""A report's advice, in the words of PopTorch's options."""

from pag_ipu.runtime.report.advice import Terms

TERMS = Terms(
    accumulate="set gradientAccumulation({count}), on the same batch",
    budget="",
    divide="divide the model evenly over {ipus} IPUs, with poptorch.BeginBlock",
    float16="call half() on the model and its inputs",
    loop_checkpoint="",
    offload_optimizer="give setOptimizerLocation useOnChipStorage(False)",
    offload_weights="give setWeightLocation useOnChipStorage(False)",
    pipeline="use PipelinedExecution",
    shard_optimizer="give setOptimizerLocation useReplicatedTensorSharding(True)",
)
