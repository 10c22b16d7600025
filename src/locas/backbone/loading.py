"""Loads a model and its tokenizer from a folder or the hub, with clear errors."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.peft_utils import find_adapter_config_file
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from locas.backbone import quantised, random_models
from locas.backbone.architectures import BUILT_IN, unsupported
from locas.backbone.devices import (
    NF4,
    QUANTISED,
    SPREAD,
    choose_device,
    choose_dtype,
    dtype_name,
    free_bytes,
)
from locas.backbone.ffn import find_ffns
from locas.backbone.fingerprint import remember_fingerprint
from locas.errors import LocasError, require_extra
from locas.hub import load_or_download

# gpt-oss and Ministral 3 are published in these formats, which transformers can unpack as it loads.
_UNPACKED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def load_pretrained(
    name: str, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model, from the local cache if possible, so that it stays the same revision."""
    spread = device == SPREAD
    form = dtype_name(dtype) if dtype is not None and dtype_name(dtype) in QUANTISED else None
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    if spread:
        require_extra("A model on several devices", "large", "accelerate")
        if form:
            raise LocasError(f"An {form} backbone is kept on one device. Name it with --device.")
    if form == NF4:
        require_extra("An nf4 backbone", "nf4", "bitsandbytes")
    if Path(name).expanduser().is_dir():
        name = str(Path(name).expanduser().resolve())
    if name.startswith(random_models.PREFIX):
        model, tokenizer = random_models.build(name, device, dtype)
    else:
        # In its own dtype, a file is mapped and not copied, so it can be larger than the RAM.
        loading = partial(_load, name, "auto" if form else dtype, SPREAD if spread else None)
        model, tokenizer = load_or_download(name, loading)
    if form:
        _quantise(model, form, dtype)
    if not spread:
        torch.nn.Module.to(model, device)
    return model, tokenizer


def auto_class(config: PreTrainedConfig) -> Any:
    """The class that loads a built-in model. Some multimodal ones don't count as causal."""
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if causal else AutoModelForImageTextToText


def already_quantised(name: str, quantization_config: Any) -> LocasError:
    method = _method(quantization_config)
    advice = (
        "Load it with locas.load(), which unpacks that format"
        if method in _UNPACKED
        else "Name the model that it was made from"
    )
    return LocasError(
        f"{name} is already quantised{f' with {method}' if method else ''}, so its slots can't be "
        f"cloned. {advice}, and add --dtype int8 or nf4 to save RAM."
    )


def unmerged_adapter(problem: str) -> LocasError:
    return LocasError(
        f"{problem}, and a memory needs plain weights. Merge the adapter into its base first: "
        "peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()."
    )


def _method(quantization_config: Any) -> str:
    """The name of a checkpoint's quantisation method, or "" if it gives none, as MLX's do."""
    fields = getattr(quantization_config, "__dict__", quantization_config)
    method = fields.get("quant_method", "") if isinstance(fields, dict) else ""
    return str(getattr(method, "value", method))


def _quantise(model: PreTrainedModel, form: str, dtype: torch.dtype) -> None:
    """Quantise the linear layers. The fingerprint is kept, so the original's memories load."""
    remember_fingerprint(model)
    for ffn in find_ffns(str(model.name_or_path), model):
        quantised.quantise(ffn.layer, form, dtype)
    if not quantised.form_of(model):
        raise LocasError(
            f"{model.name_or_path} has no linear layers for {form}. Leave out --dtype."
        )
    _cast_weights(model, dtype)


def _cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Buffers, such as RoPE's frequencies, keep their precision."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def _load(
    name: str, dtype: torch.dtype | str, device_map: str | None, local: bool
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    fields, _ = PreTrainedConfig.get_config_dict(name, local_files_only=local)
    if not fields and find_adapter_config_file(name, local_files_only=local):
        raise unmerged_adapter(f"{name} is a PEFT adapter")
    if not fields:
        raise LocasError(f"{name} is not a Hugging Face model: it has no config.json.")
    unpacking = _unpacking(name, fields)
    config = _supported_config(name, fields.get("model_type", ""), local)
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=local, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LocasError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if isinstance(dtype, torch.dtype) and not device_map and (unpacking or config.dtype != dtype):
        _check_free_ram(name, config, dtype)
    loaded: Any = auto_class(config).from_pretrained(
        name,
        dtype=dtype,
        device_map=device_map,
        local_files_only=local,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        **unpacking,
    )
    model, info = loaded
    if missing := sorted(info["missing_keys"]):
        raise LocasError(f"{name} is not a whole language model: it lacks {missing[0]}.")
    if unpacking and isinstance(dtype, torch.dtype):  # transformers 5.17 unpacks to another dtype
        _cast_weights(model, dtype)
    return model, tokenizer


def _unpacking(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The options that load a quantised checkpoint as floats. Refuses any other format."""
    parts = (fields, fields.get("text_config") or {})
    if not (found := next(filter(None, (p.get("quantization_config") for p in parts)), None)):
        return {}
    if (method := _method(found)) not in _UNPACKED:
        raise already_quantised(name, found)
    if method == "mxfp4" and torch.__version__ < "2.7":
        raise LocasError(f"{name} is in MXFP4, and unpacking that needs torch 2.7. Upgrade torch.")
    require_extra(f"A checkpoint in {method}", "large", "accelerate")
    return {"quantization_config": _UNPACKED[method](dequantize=True)}


def _supported_config(name: str, model_type: str, local: bool) -> PreTrainedConfig:
    """Refuse a model that can't have a memory before any of its weights are downloaded."""
    if model_type not in CONFIG_MAPPING:
        raise unsupported(name, model_type, "it needs code that transformers doesn't have")
    config: PreTrainedConfig = AutoConfig.from_pretrained(
        name, local_files_only=local, trust_remote_code=False
    )
    if model_type in BUILT_IN:
        return config
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(name, model_type, "it is not a causal language model")
    with torch.device("meta"):
        find_ffns(name, AutoModelForCausalLM.from_config(config))
    return config


def _check_free_ram(name: str, config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Refuse, before downloading, weights whose conversion to `dtype` would not fit in RAM."""
    with torch.device("meta"):
        needed = auto_class(config).from_config(config).num_parameters() * dtype.itemsize
    if needed > (free := free_bytes(torch.device("cpu"))):
        raise LocasError(
            f"{name} needs {needed / 1e9:.1f} GB of RAM in {dtype_name(dtype)}, and "
            f"{free / 1e9:.1f} GB is free. Try --dtype bfloat16, int8 or nf4, or a smaller model. "
            "`locas resident --stop` frees any model that `locas ask` has kept."
        )
