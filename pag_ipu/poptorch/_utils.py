"""The private names that `poptorch_geometric` takes from PopTorch's module of this name."""

from pag_ipu.poptorch.structures import PARSERS as custom_arg_parsers
from pag_ipu.poptorch.structures import joined as combine_batch_tensors_gen
from pag_ipu.poptorch.structures import rebuilt as reconstructTensorStructure
from pag_ipu.poptorch.structures import tensors_of as flattenTensorStructure

__all__ = ["combine_batch_tensors_gen", "custom_arg_parsers", "flattenTensorStructure", "reconstructTensorStructure"]
