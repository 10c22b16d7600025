"""Export as a plain transformers folder, or as a PEFT adapter and its widened base."""

import copy
import json
import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file

from locas.backbone.backbone import Backbone
from locas.backbone.ffn import stored_as
from locas.export import Export, chat_template, folding
from locas.export.checking import compare_with_live
from locas.export.folding import Weight
from locas.export.layout import Layout, smallest_layout, zero_padded
from locas.export.target import BASE_MARK, atomic_output, base_for
from locas.generate.prompts import LABELS
from locas.memory.slots import Memory

_SMALLEST_SHARD = 2**27  # bytes. Writing holds one shard at a time in RAM
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, folding.MAX_RANK)
_PROCESSOR_FILES = "*processor_config.json"  # for images, video and audio


def export_model(backbone: Backbone, memory: Memory, path: Path) -> Export:
    with atomic_output(path) as folder:
        _write(backbone, folder, smallest_layout(backbone, memory))
        comparison = compare_with_live(backbone, memory, folder, None)
    command = f"{_python_command(backbone, path, path)}\n{_vllm_command(backbone, memory, path)}"
    return Export(path, command, None, *comparison)


def export_adapter(backbone: Backbone, memory: Memory, path: Path, base: Path | None) -> Export:
    slots = folding.adapter_slots(backbone, memory)
    widest = max(len(matrices[0]) for matrices in slots.values())
    base, width = base_for(backbone, widest, path, base, "", _read_base_info)
    if not base.exists():
        with atomic_output(base) as folder:
            _write(backbone, folder, zero_padded(backbone, width))
            marker = {"model": backbone.name, "fingerprint": backbone.fingerprint, "width": width}
            (folder / BASE_MARK).write_text(json.dumps(marker))
    modules = list(folding.lora(backbone, width, slots))
    tensors = {
        f"base_model.model.{name}.lora_{part}.weight": tensor
        for name, a, b in modules
        for part, tensor in (("A", a), ("B", b))
    }
    rank = max(len(a) for _, a, _ in modules)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.resolve()),
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _target_modules(backbone),
        "layers_to_transform": list(slots),
        "fan_in_fan_out": stored_as(backbone.ffns[0].out_projection) == "columns",
        "inference_mode": True,
    }
    if lower := {name: len(a) for name, a, _ in modules if len(a) < rank}:
        config |= {"rank_pattern": lower, "alpha_pattern": lower}
    # The base is shared, so its chat template suits memories with no direct slots.
    own_template = memory.direct and backbone.tokens.has_chat_template
    with atomic_output(path) as folder:
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
        if own_template:
            chat_template.for_transformers(backbone.tokens, memory).save_pretrained(folder)
        comparison = compare_with_live(backbone, memory, base, folder)
    command = _python_command(backbone, path, path if own_template else base)
    if allowed := next((each for each in _VLLM_RANKS if each >= rank), None):
        lora = ["--max-lora-rank", str(allowed), "--lora-modules", f"{path.name}={path}"]
        lora += ["--chat-template", str(path / "chat_template.jinja")] if own_template else []
        command += f"\n{_vllm_command(backbone, memory, base, '--enable-lora', *lora)}"
    else:
        command += (
            f"\n# Its rank of {rank} is too wide for vLLM. Compress the memory, or use --format hf."
        )
    return Export(path, command, base, *comparison)


def _write(backbone: Backbone, folder: Path, layout: Layout) -> None:
    model, config = backbone.model, copy.deepcopy(backbone.model.config)
    text_config = config.get_text_config()
    setattr(text_config, backbone.architecture.width, layout.width)
    if adjustment := backbone.architecture.width_adjustment:
        setattr(text_config, adjustment, False)
    text_config.num_hidden_layers = len(layout.layers)
    for key, value in text_config.to_dict().items():  # such as layer_types and no_rope_layers
        if "layer" in key and isinstance(value, list) and len(value) == backbone.depth:
            setattr(text_config, key, [value[layer.source] for layer in layout.layers])
    config.architectures, config.dtype = [type(model).__name__], backbone.dtype
    config.save_pretrained(folder)
    chat_template.for_transformers(backbone.tokens, layout.memory).save_pretrained(folder)
    GenerationConfig(  # greedy and with no penalties, as the live memory is
        do_sample=False,
        bos_token_id=model.generation_config.bos_token_id,
        eos_token_id=sorted(backbone.stop_tokens) or None,
        pad_token_id=model.generation_config.pad_token_id,
    ).to_json_file(folder / "generation_config.json")
    for file in _processor_files(backbone):
        shutil.copyfile(file, folder / file.name)

    shards = list(_shards(folding.weights(backbone, layout), backbone.dtype.itemsize))
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(shards, 1):
        name = "model" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}"
        # Under the names of the model's own checkpoints, which other engines expect.
        tensors = revert_weight_conversion(model, {weight.name: weight.make() for weight in shard})
        save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"{name}.safetensors")
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _is_multimodal(backbone: Backbone) -> bool:
    return backbone.config is not backbone.model.config


def _processor_files(backbone: Backbone) -> list[Path]:
    """A multimodal backbone's processor configs, which vLLM needs even to serve text.

    Loading a model doesn't download them, so they are fetched here, at the cached revision.
    """
    name = backbone.model.name_or_path
    if not (name and _is_multimodal(backbone)):
        return []
    folder = Path(name)
    with suppress(Exception):  # the export runs in transformers without them, as its command says
        if not folder.is_dir():
            folder = Path(str(cached_file(name, "config.json", local_files_only=True))).parent
            snapshot_download(name, revision=folder.name, allow_patterns=_PROCESSOR_FILES)
    return list(folder.glob(_PROCESSOR_FILES))


def _shards(weights: list[Weight], itemsize: int) -> Iterator[list[Weight]]:
    sizes = [math.prod(weight.shape) * itemsize for weight in weights]
    limit, start = max(_SMALLEST_SHARD, sum(sizes) // 10), 0
    for end in range(1, len(weights) + 1):
        if end == len(weights) or sum(sizes[start : end + 1]) > limit:
            yield weights[start:end]
            start = end


def _target_modules(backbone: Backbone) -> list[str]:
    """PEFT's names for the FFN's projections, qualified where attention uses the same name."""
    ffn = backbone.ffns[0]
    paths = {module: path for path, module in ffn.layer.named_modules()}
    endings = [path.rpartition(".")[2] for path in paths.values()]
    projections = [paths[module] for module in (*ffn.in_projections, ffn.out_projection)]
    return [p if endings.count(short := p.rpartition(".")[2]) > 1 else short for p in projections]


def _read_base_info(base: Path) -> tuple[str, int] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        marker = json.loads((base / BASE_MARK).read_bytes())
        return str(marker["fingerprint"]), int(marker["width"])
    return None


def _python_command(backbone: Backbone, model: Path, tokenizer: Path) -> str:
    question: object = [{"role": "user", "content": "Hello"}]
    options = "max_new_tokens=64, do_sample=False"
    if not backbone.tokens.has_chat_template:
        question = f"{LABELS['user']}Hello\n{LABELS['assistant'].rstrip()}"
    code = (
        "import sys, transformers; "
        'p = transformers.pipeline("text-generation", sys.argv[1], tokenizer=sys.argv[2]); '
        f'print(p({json.dumps(question)}, {options})[0]["generated_text"])'
    )
    return shlex.join(["python", "-c", code, str(model), str(tokenizer)])


def _vllm_command(backbone: Backbone, memory: Memory, model: Path, *options: str) -> str:
    """vLLM ignores `do_sample`, and may run a float32 model in float16."""
    greedy = ["--override-generation-config", json.dumps({"temperature": 0})]
    dtype = ["--dtype", "bfloat16"] if memory.direct else []
    command = f"# or: {shlex.join(['vllm', 'serve', str(model), *greedy, *dtype, *options])}"
    if _is_multimodal(backbone) and not any(model.glob(_PROCESSOR_FILES)):
        command += (
            "\n# vLLM needs the backbone's processor files, which were not found. Copy its "
            f"{_PROCESSOR_FILES} into the model's folder."
        )
    return command
