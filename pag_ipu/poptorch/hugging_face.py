"""A model of transformers from its config alone, on the meta device, as a loss with parameters and a batch."""

from __future__ import annotations

import inspect
import os
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from pag_ipu.poptorch.modules import ModuleFunction
from pag_ipu.runtime.arguments import ArraySpec

# The tasks whose batch follows from a config. Where its architecture is none of them, the first that it has is taken.
_TASKS = ("SpeechSeq2Seq", "Seq2SeqLM", "ImageClassification", "MaskedLM", "CausalLM", "SequenceClassification")
_LENGTHS = ("max_target_positions", "max_position_embeddings")


class Task(NamedTuple):
    """`state` has the buffers that training changes, if there are any, and `loss` then takes and gives those."""

    name: str
    loss: Callable[..., Any]
    params: dict[str, Any]
    state: dict[str, Any] | None
    batch: dict[str, ArraySpec]


def task_of(name: str, examples: int, length: int | None) -> Task:
    """`name` is one on the Hub, or the path of a `config.json` or of its folder. No code of the model's own is run."""
    import transformers

    if not os.path.exists(name) and (name.endswith(".json") or name.startswith((".", os.sep))):
        raise ValueError(f"there is no file or folder {name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    classes = {
        task: getattr(transformers, f"AutoModelFor{task}")._model_mapping.get(type(config), None) for task in _TASKS
    }
    classes = {task: kinds if isinstance(kinds, tuple) else (kinds,) for task, kinds in classes.items() if kinds}
    if not classes:
        raise ValueError(
            f"transformers has a {config.model_type} model for none of {', '.join(_TASKS)}; plan it with from_torch"
        )
    own = [(task, kind) for task in classes for kind in classes[task] if kind.__name__ in (config.architectures or ())]
    task, kind = (own or [(task, kinds[0]) for task, kinds in classes.items()])[0]
    batch = _batch(task, config, examples, length)
    with torch.device("meta"):
        model = kind(config).float().train()
    for key in batch.keys() - inspect.signature(model.forward).parameters.keys():
        raise ValueError(f"{kind.__name__} takes no {key}, so its batch is not known; plan it with from_torch")
    function = ModuleFunction(model, (), {})
    tracked = [part for part, module in model.named_modules() if getattr(module, "track_running_stats", False)]
    state = {key: x for key, x in function.buffers.items() if key.rpartition(".")[0] in tracked}

    def loss(params: Any, *rest: Any) -> Any:
        result, new_state = function.with_buffers(params, rest[0] if state else {}, **rest[-1])
        return (result["loss"], new_state) if state else result["loss"]

    return Task(kind.__name__, loss, function.first_params(), state or None, batch)


def _batch(task: str, config: Any, examples: int, length: int | None) -> dict[str, ArraySpec]:
    if task == "ImageClassification":
        size = np.broadcast_to(getattr(config, "image_size", 224), 2).tolist()
        return {
            "pixel_values": ArraySpec((examples, config.num_channels, *size)),
            "labels": ArraySpec((examples,), np.int32),
        }
    most: Any = next((getattr(config, key) for key in _LENGTHS if getattr(config, key, None)), None)
    if length is None and most is None:
        raise ValueError(f"a {config.model_type} model has no length of its own; pass --length")
    # Rotary positions go on beyond the config's length. A table of them does not.
    if length and most and length > most and not getattr(config, "rope_parameters", None):
        raise ValueError(f"--length is {length}, but this model has only {most} positions")
    tokens = ArraySpec((examples, length or most), np.int32)
    if task == "SpeechSeq2Seq" and hasattr(config, "num_mel_bins"):
        return {
            "input_features": ArraySpec((examples, config.num_mel_bins, 2 * config.max_source_positions)),
            "labels": tokens,
        }
    return {
        "input_ids": tokens,
        "labels": ArraySpec((examples,), np.int32) if task == "SequenceClassification" else tokens,
    }
