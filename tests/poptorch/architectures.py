"""Hugging Face's architectures at a small size with random weights, each with a batch."""

import re

import torch
import transformers

from tests.poptorch.oracle import Scored

# Settings by the names that configurations give them. Lists have an entry for each stage.
SMALL = {
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim projection_dim": 16,
    "pooler_hidden_size output_hidden_size true_hidden_size intra_bottleneck_size": 16,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner dff moe_intermediate_size": 24,
    "shared_expert_intermediate_size ffn_hidden_size": 24,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers": 1,
    "num_encoder_layers": 1,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 2,
    "num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads": 2,
    "head_dim d_kv d_head": 8,
    "rotary_dim": 4,
    "num_local_experts num_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 50,
    "max_position_embeddings n_positions max_target_positions": 32,
    "sliding_window": 4,
    "pad_token_id decoder_start_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 3,
    "image_size": 32,
    "patch_size": 8,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "conv_dim": [8, 8],
    "conv_kernel": [5, 3],
    "conv_stride": [3, 2],
    "num_mel_bins": 8,
    "max_source_positions": 6,
}
_RANDOM = re.compile("drop(out|_path|_connect)|pdrop|layerdrop|jitter|mask_(time|feature)_prob")


def _settings(config):
    """What makes it small, and turns off whatever is random."""
    given = config.to_dict()
    settings = {name: value for names, value in SMALL.items() for name in names.split() if name in given}
    settings = {
        name: x for name, x in settings.items() if isinstance(x, list) == isinstance(given[name], (list, tuple))
    }
    settings.update({name: 0.0 for name, x in given.items() if _RANDOM.search(name) and type(x) is float})
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    return {**settings, **{name: _with(getattr(config, name)) for name in parts}}


def _with(config):
    return {"model_type": config.model_type, **_settings(config)}


def _text(config):
    mask = torch.arange(8) < torch.tensor([[8], [5]])
    ids = torch.randint(4, 50, (2, 8)).index_put((torch.arange(2), mask.sum(1) - 1), torch.tensor(3))
    return {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()}


def _image(config):
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def _waveform(config):
    return {
        "input_values": torch.randn(2, 60),
        "attention_mask": (torch.arange(60) < torch.tensor([[60], [45]])).long(),
    }


INPUTS = {
    "text": _text,
    "image": _image,
    "waveform": _waveform,
    "both": lambda config: {**_text(config), **_image(config)},
    "video": lambda config: {"pixel_values": torch.randn(2, 2, 3, 32, 32)},
    "mel": lambda config: {"input_features": torch.randn(2, 8, 12)},
    "frames": lambda config: {"input_features": torch.randn(2, 12, 8)},
    "spectrogram": lambda config: {"input_values": torch.randn(2, 12, 8)},
    "channel": lambda config: {"input_values": torch.randn(2, 1, 60)},
}


def build(model_type, inputs, head="", **settings):
    """The model in training mode as a module that gives one number, and its arguments."""
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**{**_settings(kind()), **settings})
    config.use_cache = False
    net = getattr(transformers, f"AutoModel{head}").from_config(config).train()
    batch = INPUTS[inputs](config)
    if config.is_encoder_decoder and inputs != "image":
        batch["decoder_input_ids"] = torch.randint(4, 50, (2, 5))
    if head in ("ForCausalLM", "ForMaskedLM"):
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    # As they are made, many weights are zero or tiny, and would hide what follows them.
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += torch.randn(parameter.shape) * 0.1
    return Scored(net), batch


def _rows(inputs, head, names):
    return {name: (inputs, head, {}) for name in names.split()}


STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2}
SWIN = {"depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 4, "embed_dim": 8}
ARCHITECTURES = {
    **_rows("text", "ForMaskedLM", "bert roberta distilbert albert electra mpnet modernbert roformer convbert"),
    **_rows("text", "ForMaskedLM", "mobilebert squeezebert"),
    **_rows("text", "ForCausalLM", "gpt2 gptj gpt_neox opt bloom llama mistral qwen3 gemma2 phi3 falcon"),
    **_rows("text", "ForCausalLM", "mixtral qwen2_moe olmoe gpt_oss granitemoe"),
    **_rows("text", "ForCausalLM", "gemma3_text olmo2 starcoder2 cohere codegen"),
    **_rows("text", "", "t5 bart m2m_100 xlnet pegasus"),
    "deberta": ("text", "ForSequenceClassification", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "deberta-v2": (
        "text",
        "ForMaskedLM",
        {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 4, "conv_kernel_size": 3},
    ),
    "mamba": ("text", "ForCausalLM", {"state_size": 4}),
    **_rows("image", "ForImageClassification", "vit dinov2"),
    **_rows("image", "", "deit"),
    "beit": ("image", "", {"use_relative_position_bias": True}),
    "swin": ("image", "ForImageClassification", SWIN),
    "swinv2": ("image", "ForImageClassification", SWIN),
    "resnet": ("image", "ForImageClassification", STAGES),
    "convnext": ("image", "ForImageClassification", {**STAGES, "patch_size": 4}),
    "convnextv2": ("image", "", {**STAGES, "patch_size": 4}),
    "regnet": ("image", "", {**STAGES, "groups_width": 4}),
    "poolformer": ("image", "ForImageClassification", {**STAGES, "num_encoder_blocks": 2}),
    "bit": ("image", "", {"depths": [2, 2], "hidden_sizes": [32, 64], "embedding_size": 8, "num_groups": 2}),
    "focalnet": ("image", "", {"depths": [2, 2], "hidden_sizes": [8, 16], "embed_dim": 8, "patch_size": 4}),
    "segformer": (
        "image",
        "ForSemanticSegmentation",
        {
            **STAGES,
            "num_encoder_blocks": 2,
            "num_attention_heads": [1, 2],
            "decoder_hidden_size": 8,
            "sr_ratios": [2, 1],
        },
    ),
    "yolos": ("image", "ForObjectDetection", {"image_size": [48, 40], "num_detection_tokens": 3}),
    "videomae": ("video", "", {"num_frames": 2}),
    **_rows("both", "", "clip siglip"),
    **_rows("waveform", "ForCTC", "wav2vec2 hubert wavlm data2vec-audio unispeech"),
    "sew": ("waveform", "", {}),
    "wav2vec2-conformer": ("waveform", "", {"conv_depthwise_kernel_size": 3, "max_source_positions": 20}),
    "whisper": ("mel", "", {}),
    "audio-spectrogram-transformer": (
        "spectrogram",
        "",
        {"max_length": 12, "patch_size": 4, "frequency_stride": 2, "time_stride": 3},
    ),
    "speech_to_text": ("frames", "", {"input_feat_per_channel": 8, "conv_channels": 8}),
}
