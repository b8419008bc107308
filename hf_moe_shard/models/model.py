"""What every model of ours adds to its family's class: loading, packing and saving."""

import copy
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from ..experts.derived import Mixin
from ..files import staged
from ..parallel import Collection, Sharding, Whole, is_first_rank, together
from ..parallel.ranks import join
from ..upstream.transformers import LOAD_WEIGHTS
from .base_id import default_base_id
from .checkpoints import Entry, check_method, gguf
from .checkpoints.names import rename
from .checks import check_config, choose_formats
from .config import LoadRequest, locate_gguf
from .documents import isolate_documents
from .embeddings import LoadedEmbeddings
from .layers import adopt_layers
from .load_plan import LoadPlan
from .loading import pack_in_place
from .placement import check_training, shards_at_load
from .towers import MEDIA, borrow_media, encode_borrowed, has_towers

WEIGHT_FILES = ("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json")
_REFUSED = "quantization_config state_dict distributed_config tp_plan tp_size ignore_mismatched_sizes key_mapping"


def check_no_adapter_in(folder: str | os.PathLike) -> None:
    if os.path.exists(os.path.join(folder, ADAPTER_CONFIG_NAME)):
        raise FileExistsError(
            f"{folder} holds an adapter, which Transformers would add to a model saved there: choose another folder"
        )


class MoeShardModel(Mixin, PreTrainedModel):
    trains_new_head = True
    head_options: tuple[str, ...] = ()
    """Config fields that `from_pretrained` takes too."""
    sharding: Sharding | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(self._own_part(config), *args, **kwargs)
        self.reshape()
        adopt_layers(self)
        self.loaded_embeddings = LoadedEmbeddings(self.config.get_text_config().vocab_size)
        self.base_sample: dict[str, list[float]] = {}
        self.base_model.register_forward_pre_hook(_CallChecks(self), with_kwargs=True)
        if not self.config.is_encoder_decoder:
            self.base_model.register_forward_pre_hook(isolate_documents, with_kwargs=True)
        if has_towers(self):
            self.get_decoder().register_forward_pre_hook(encode_borrowed, with_kwargs=True)
        if not any(parameter.is_meta for parameter in self.parameters()):
            if self.config.shard_options.expert_parallel_size > 1 or self.config.offload_experts:
                raise ValueError("load: expert_parallel_size and offload_experts need from_pretrained")
            if formats := choose_formats(self, self.config.shard_options, {}):
                pack_in_place(self, formats)
                LoadPlan(LoadRequest(source=self.name_or_path)).postprocess_model(self)

    @classmethod
    def derived_name(cls, stock: type) -> str:
        """Transformers finds a model's conversion rules, loss and attention by its class's name and module."""
        return stock.__name__

    @classmethod
    def derived_attributes(cls, stock: type) -> dict[str, Any]:
        return {"__module__": stock.__module__, "__qualname__": f"MoeShard{cls.derived_name(stock)}"}

    def extra_repr(self) -> str:
        return "run by hf_moe_shard"

    @classmethod
    def _own_part(cls, config: Any) -> Any:
        """The text model of a multimodal family takes the text config alone."""
        is_whole = isinstance(config, cls.config_class) or config.get_text_config() is config
        return config if is_whole else copy.deepcopy(config).text_part()

    @classmethod
    def from_pretrained(cls, source: Any, *args: Any, config: Any, reads_weights: bool = True, **kwargs: Any) -> Any:
        for name in _REFUSED.split():
            if kwargs.pop(name, None):
                raise ValueError(f"load: {name}= cannot be combined with MoeShardConfig, which decides that itself")
        config = cls._own_part(copy.deepcopy(config))
        for name in [name for name in cls.head_options if name in kwargs]:
            setattr(config, name, kwargs.pop(name))
        request = LoadRequest(source=os.fspath(source), stored=config.stored_quantization, reads_weights=reads_weights)
        check_method(request.stored)
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        if shards_at_load(config.shard_options):
            if config.offload_experts:
                raise ValueError("load: offload_experts cannot go with expert_parallel_size, ZeRO-3 or FSDP2")
            join(config.expert_parallel_size)
            given = kwargs.pop("device_map", None)
            if given == "auto" or (isinstance(given, dict) and len(set(given.values())) > 1):
                raise ValueError("load: each rank of a sharded model uses its own device; leave out device_map")
        if config.base_revision and kwargs.get("revision") is None:
            kwargs["revision"] = config.base_revision
        if (subfolder := kwargs.get("subfolder") or config.base_subfolder) not in (None, "."):
            kwargs["subfolder"] = config.base_subfolder = subfolder
        gguf_file = kwargs.pop("gguf_file", None) or config.gguf_file
        if config.gguf_file not in (None, gguf_file):
            raise ValueError(f"load: the config was read from {config.gguf_file}, not from {gguf_file}")
        if gguf_file:
            config.gguf_file, request.gguf_paths = gguf_file, locate_gguf(source, gguf_file, kwargs)
            narrow = config.dtype or gguf.exact_in_bfloat16(gguf.read_header(list(request.gguf_paths)))
            config.dtype = config.dtype or (torch.bfloat16 if narrow else torch.float32)
            # Transformers is shown no file, or it would decode this one itself.
            source, kwargs = None, kwargs | {"state_dict": {}, "revision": None, "adapter_kwargs": None}
        elif not any(Path(source).glob("*.safetensors")):
            with torch.device("meta"):
                check_config(cls(copy.deepcopy(config)), request.stored)
        # Hub kernels are downloaded code, and would replace the forwards that ours stand in.
        kwargs = {"use_kernels": False} | kwargs | {"use_safetensors": True}
        return super().from_pretrained(source, *args, config=config, quantization_config=request, **kwargs)

    @classmethod
    def without_weights(cls, source: str, config: Any, **kwargs: Any) -> Any:
        """The model, checked against its checkpoint but still empty. Its `load_plan` reads parts of it on demand."""
        return cls.from_pretrained(source, config=config, reads_weights=False, **kwargs)

    @LOAD_WEIGHTS.override
    @classmethod
    def load_weights(cls, stock: Any, model: Any, state_dict: Any, files: Any, settings: Any, **unused: Any) -> Any:
        settings.hf_quantizer.load(model, settings.device_map, settings.dtype_plan)
        return vars(settings.hf_quantizer).pop("report"), None

    def reshape(self) -> None:
        """Change the stock model's modules, before ours stand in front of them."""

    def own_conversions(self) -> list[Any]:
        """Rules for reading and writing checkpoints that follow from `reshape`."""
        return []

    @property
    def base_id(self) -> str:
        """What an adapter records as its base. Weights that came from no file go by their family."""
        config = self.config
        return config.base_id or default_base_id(str(self.name_or_path), config.gguf_file) or config.model_type

    @property
    def base_subfolder(self) -> str | None:
        """Which of a repo's models this is: "." for the top one, and None if the caller has named the base."""
        if self.config.gguf_file:
            # A GGUF repo's folders hold formats of one model.
            return None
        if self.config.base_subfolder:
            return Path(self.config.base_subfolder).as_posix()
        return None if self.config.base_id else "."

    def load_adapter(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("Load the base model, and then call hf_moe_shard.load_adapter(model, adapter)")

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes a checkpoint's names too. `Trainer` resumes through this, and would skip experts stored one by one."""
        if state_dict.keys() - self.state_dict().keys():
            renamed, _ = rename(self, {name: Entry.of(tensor) for name, tensor in state_dict.items()})
            state_dict = {name: entry.whole() for name, entry in renamed.items()}
        return super().load_state_dict(state_dict, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        if self.sharding or self.get_input_embeddings().weight.dtype == torch.uint8:
            raise NotImplementedError("Sharded or packed embeddings cannot be resized: resize and save a float model")
        return super().resize_token_embeddings(*args, **kwargs)

    def untied_head_scale(self) -> float:
        """What a tied head's weight must be multiplied by to give the same logits once it is untied."""
        return 1.0

    def save_pretrained(self, save_directory: str | os.PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        """Every rank of a sharded model calls this, and the first writes."""
        if not self.sharding:
            return self._write(save_directory, **kwargs) if is_main_process else None
        with together("save_pretrained"):
            whole, found = Whole(self), {}
            with Collection(save_directory) as collection:
                for name, tensor in whole.tensors.items():
                    if id(tensor) not in found:
                        found[id(tensor)] = collection.keep(whole.read(name))
            if is_first_rank():
                state = {name: found[id(tensor)] for name, tensor in whole.tensors.items()}
                # Transformers transposes some tensors if their shape is not the parameter's, which is only a slice.
                self.__dict__["get_parameter"] = state.__getitem__
                try:
                    self._write(save_directory, **{"max_shard_size": "5GB"} | kwargs | {"state_dict": state})
                finally:
                    del self.__dict__["get_parameter"]

    def _write(self, folder: str | os.PathLike, **kwargs: Any) -> None:
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", os.path.basename(os.path.abspath(folder)))
        variant = kwargs.get("variant") or hasattr(self, "peft_config")
        if not variant:
            check_no_adapter_in(folder)
        # With a quantizer present, Transformers ignores the state dict that it is given.
        quantizer = self.__dict__.pop("hf_quantizer", None)
        try:
            with staged(folder, () if variant else WEIGHT_FILES) as stage:
                super().save_pretrained(str(stage), **kwargs)
        finally:
            if quantizer:
                self.hf_quantizer = quantizer


class _CallChecks:
    """A hook on the backbone, which every trainer calls, even one that runs the head itself."""

    def __init__(self, model: Any) -> None:
        # A strong reference would be a cycle, and `del model` would not free the weights.
        self.model = weakref.ref(model) if model is not None else lambda: None

    def __reduce__(self) -> tuple:
        return type(self), (self.model(),)

    def __call__(self, backbone: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        media = [name for name in MEDIA if kwargs.get(name) is not None]
        if media and not has_towers(backbone):
            raise ValueError(f"layer: a text model would ignore {media[0]}; load with AutoModelForImageTextToText")
        if torch.compiler.is_compiling() or (model := self.model()) is None:
            return None
        if backbone.training and torch.is_grad_enabled():
            check_training(model)
        return args, borrow_media(backbone, kwargs) if model.sharding and has_towers(backbone) else kwargs
