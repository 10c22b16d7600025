"""GGUF export: a whole model with an Ollama Modelfile, or a LoRA and its widened base."""

import math
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from locas.atomic import write_whole
from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.export import Export, chat_template, folding, ollama
from locas.export.folding import Weight
from locas.export.gguf_vocabulary import add_vocabulary
from locas.export.layout import Layout, smallest_layout, unsplit_layout, zero_padded
from locas.export.target import atomic_output, base_for
from locas.memory.slots import Memory

_FINGERPRINT, _WIDTH = "locas.fingerprint", "locas.width"
_INSTEAD = "Export with --format hf, and convert that with llama.cpp's own script."
# llama.cpp's `deci` is Llama with an FFN width for each layer. It can hold these, but not Qwen3,
# which normalises its queries and keys.
_UNEVEN, _UNEVEN_HOLDS = "deci", ("llama", "qwen2")


def export_model(backbone: Backbone, memory: Memory, path: Path) -> Export:
    plan = unsplit_layout if _family(backbone) in _UNEVEN_HOLDS else smallest_layout
    layout = plan(backbone, memory)
    with _file_in(path, "model.gguf") as (partial, file):
        _write(backbone, partial, layout)
        content = ollama.modelfile(backbone, memory, file.name).encode()
        if file != path:
            (partial.parent / "Modelfile").write_bytes(content)
    modelfile = ollama.place_beside(file, content)
    if not modelfile.exists():
        write_whole(modelfile, content)
    command = f"{_serve_command(backbone, file)}\n# or: {ollama.command(path, modelfile)}"
    if memory.direct:
        quantise = _quantise_command(file, memory.direct.circuit.address_layer)
        command += f"\n# To quantise it, keeping the address slots in float32:\n# {quantise}"
    return Export(file, command)


def write_backbone(backbone: Backbone, path: Path) -> None:
    """Write the backbone alone, with no memory and no padding."""
    _write(backbone, path, zero_padded(backbone, backbone.ffn_width))


def _serve_command(backbone: Backbone, model: Path, *options: str) -> str:
    """A base model goes on to invent the next question, so its answer ends with the line."""
    stop = [] if backbone.tokens.has_chat_template else ["--reverse-prompt", r"\n"]
    return shlex.join(["llama-server", "--jinja", "--temp", "0", *stop, "-m", str(model), *options])


def _quantise_command(file: Path, address_layer: int) -> str:
    """An address score is a small difference of large terms, which 8 bits round too coarsely.

    No layer below the address slots is split, so their layer has the same index in the export.
    """
    command = ["llama-quantize"]
    for projection in ("gate", "up"):
        command += ["--tensor-type", f"blk.{address_layer}.ffn_{projection}=f32"]
    return shlex.join([*command, str(file), str(file.with_stem(f"{file.stem}-Q8_0")), "Q8_0"])


def export_adapter(backbone: Backbone, memory: Memory, path: Path, base: Path | None) -> Export:
    names, slots = (
        _names(_family(backbone), backbone.depth),
        folding.adapter_slots(backbone, memory),
    )
    widest = max(len(matrices[0]) for matrices in slots.values())
    base, width = base_for(backbone, widest, path, base, ".gguf", _read_base_info)
    if not base.exists():
        with atomic_output(base) as partial:
            _write(backbone, partial, zero_padded(backbone, width))
    with (
        _file_in(path, "adapter.gguf") as (partial, file),
        closing(gguf.GGUFWriter(partial, _family(backbone))) as writer,
    ):
        writer.add_type("adapter")
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, widest)
        for name, a, b in folding.lora(backbone, width, slots):
            b = b * (len(a) / widest)  # llama.cpp multiplies by alpha over the tensor's own rank
            writer.add_tensor(f"{names.get_name(name)}.weight.lora_a", a.numpy())
            writer.add_tensor(f"{names.get_name(name)}.weight.lora_b", b.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    options = ["--lora", str(file)]
    if memory.direct:  # the base is shared, so its own chat template suits other memories
        template = base.with_suffix(".direct.jinja")
        chat = chat_template.for_gguf(backbone.tokens, memory)
        write_whole(template, chat.tokenizer.get_chat_template().encode())
        options += ["--chat-template-file", str(template)]
    return Export(file, _serve_command(backbone, base, *options), base)


@contextmanager
def _file_in(path: Path, name: str) -> Iterator[tuple[Path, Path]]:
    """The temporary and final paths of the file: `path` if it ends in .gguf, else path/name."""
    with atomic_output(path) as partial:
        if path.suffix == ".gguf":
            yield partial, path
        else:
            partial.mkdir()
            yield partial / name, path / name


def _write(backbone: Backbone, path: Path, layout: Layout) -> None:
    family = _UNEVEN if any(layer.width for layer in layout.layers) else _family(backbone)
    names, half = _names(family, len(layout.layers)), backbone.dtype == torch.bfloat16
    with closing(gguf.GGUFWriter(path, family)) as writer:
        writer.add_name(Path(backbone.name).name)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16 if half else gguf.LlamaFileType.ALL_F32)
        writer.add_float32("general.sampling.temp", 0.0)  # llama.cpp's default is 0.8
        if layout.memory is None:
            writer.add_string(_FINGERPRINT, backbone.fingerprint)
            writer.add_uint32(_WIDTH, layout.width)
        weights = _add_hyperparameters(writer, backbone, layout)
        add_vocabulary(writer, backbone, layout.memory)
        for weight in folding.weights(backbone, layout):
            name = names.get_name(weight.name, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise LocasError(f"GGUF has no name for {weight.name}. {_INSTEAD}")
            weights.append(Weight(name, weight.shape, weight.make))

        kinds = gguf.GGMLQuantizationType
        for weight in weights:
            kind, size = (kinds.BF16, 2) if half and len(weight.shape) == 2 else (kinds.F32, 4)
            count = math.prod(weight.shape)
            writer.add_tensor_info(weight.name, weight.shape, np.dtype("f4"), count * size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in weights:
            tensor = _interleaved(backbone, family, weight.name, weight.make()).contiguous()
            plain = tensor.view(torch.int16) if half and tensor.ndim == 2 else tensor.float()
            writer.write_tensor_data(plain.numpy())


def _add_hyperparameters(
    writer: gguf.GGUFWriter, backbone: Backbone, layout: Layout
) -> list[Weight]:
    """Write the model's hyperparameters, and return any RoPE tensor that they need."""
    config, size = backbone.config, backbone.head_size
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if backbone.activation not in ("silu", "swish") or kind not in ("default", "linear", "llama3"):
        raise LocasError(
            f"Locas writes GGUF for SiLU models with plain, linear or llama3 RoPE, and "
            f"{backbone.name} has {backbone.activation} and {kind}. {_INSTEAD}"
        )
    # For these families llama.cpp has no sliding window, so the context is capped at its size.
    writer.add_context_length(
        min(backbone.context_length, getattr(config, "sliding_window", 0) or 2**31)
    )
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(len(layout.layers))
    writer.add_embedding_length(backbone.hidden_size)
    widths = [layer.width or layout.width for layer in layout.layers]
    writer.add_feed_forward_length(widths if writer.arch == _UNEVEN else layout.width)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "llama3" and backbone.frequencies:
        plain = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        factors = plain / backbone.frequencies[0]
        return [Weight("rope_freqs.weight", (size // 2,), factors.float)]
    return []


def _interleaved(backbone: Backbone, family: str, name: str, tensor: Tensor) -> Tensor:
    """Permute query and key rows from transformers' half-split RoPE to GGUF's interleaved RoPE."""
    if family not in ("llama", _UNEVEN) or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return tensor
    halves: Tensor = tensor.unflatten(0, (-1, 2, backbone.head_size // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def _family(backbone: Backbone) -> str:
    if backbone.architecture.gguf is None:
        raise LocasError(
            f"Locas writes GGUF for Llama, Mistral, Qwen2 and Qwen3, and {backbone.name} is "
            f"a {backbone.config.model_type} model. {_INSTEAD}"
        )
    return backbone.architecture.gguf


def _names(family: str, depth: int) -> gguf.TensorNameMap:
    families = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(families[family], depth)


def _read_base_info(base: Path) -> tuple[str, int] | None:
    with suppress(OSError, ValueError, LookupError):
        fields = gguf.GGUFReader(base).fields
        return str(fields[_FINGERPRINT].contents()), int(fields[_WIDTH].contents())
    return None
