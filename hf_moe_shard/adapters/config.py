"""`ExpertLoraConfig`, and turning any LoRA config into explicit, checked targets."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from statistics import mode
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from ..experts import Stored
from ..models.structure import attention_linears, body_linears, experts_of, routers_of, stock_name

_EXPERT_ALIASES = {"experts", "gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
_VARIANTS = (
    "use_dora", "lora_bias", "fan_in_fan_out", "use_qalora", "alora_invocation_tokens", "arrow_config", "use_bdlora",
    "velora_config", "kasa_config", "monteclora_config", "megatron_config",
)  # fmt: skip


@dataclass
class ExpertLoraConfig(LoraConfig):
    """A LoRA on every expert and on attention. It takes all that `peft.LoraConfig` does.

    Args:
        target_modules: The dense layers to adapt: attention by default, `"all-linear"` for all, `[]` for none.
        target_parameters: The experts' matrices to adapt: all by default, `[]` for none.
        expert_r: The experts' rank, if not `r`.
        expert_lora_alpha: The experts' alpha, if not `lora_alpha`.
        target_router: Whether to adapt the routers too.
    """

    expert_r: int | None = None
    expert_lora_alpha: float | None = None
    target_router: bool = False


def unsupported_feature(config: LoraConfig) -> str | None:
    """What in `config` needs a plain dense weight, if anything."""
    if config.init_lora_weights not in (True, False, "gaussian"):
        return f"init_lora_weights={config.init_lora_weights!r}"
    return next((name for name in _VARIANTS if getattr(config, name, None)), None)


def resolved(config: ExpertLoraConfig, model: nn.Module) -> ExpertLoraConfig:
    """A copy with its defaults spelled out in stock PEFT's terms."""
    config = copy.deepcopy(config)
    modules, parameters = config.target_modules, config.target_parameters
    module_names = [stock_name(name) for name, _ in model.named_modules()]
    matrices = _expert_matrices(model)

    def short(names: list[str]) -> set[str]:
        """PEFT does not apply `layers_to_transform` to a whole name."""
        leaves = changed(config, target_modules={name.rpartition(".")[2] for name in names})
        return {n for n in _suffixes(names, module_names) if n not in names or check_target_module_exists(leaves, n)}

    if modules is None:
        modules = short(attention_linears(model))
    elif modules == "all-linear":
        modules = short(body_linears(model))
    elif isinstance(modules, str):
        picked = {name for name in module_names if check_target_module_exists(config, name)}
        leaves = {name.rpartition(".")[2] for name in picked}
        # For some families PEFT keeps only the last words of what a pattern matches, and so adapts every layer.
        modules = picked if picked != {name for name in module_names if name.rpartition(".")[2] in leaves} else modules
    elif parameters is None:
        # Habit lists the experts' projections here. They are adapted anyway.
        aliases = _EXPERT_ALIASES & set(modules)
        dense = [name for name in body_linears(model) if name.rpartition(".")[2] in aliases]
        modules = set(modules) - aliases | short(dense)

    wanted = list(matrices) if parameters is None else []
    if config.target_router:
        routers = routers_of(model)
        linear = [name for name, router in routers.items() if isinstance(router, nn.Linear)]
        if not routers or (linear and isinstance(modules, str)):
            raise ValueError("target_router=True found no router that it can add; name it in the targets yourself")
        wanted += [f"{name}.weight" for name in routers if name not in linear]
        modules = modules if isinstance(modules, str) else set(modules) | short(linear)
    # PEFT applies layers_to_transform and exclude_modules to modules only.
    leaves, excluded = {name.rpartition(".")[2] for name in wanted}, config.exclude_modules
    if excluded and not isinstance(excluded, str):
        excluded = {*excluded, *(f"{module}.{leaf}" for module in excluded for leaf in leaves)}
    trial = changed(config, target_modules=leaves, exclude_modules=excluded)
    wanted = [name for name in wanted if check_target_module_exists(trial, name)]
    parameter_names = [stock_name(name) for name, _ in model.named_parameters()]
    config.target_modules = modules
    config.target_parameters = sorted({*(parameters or ()), *_suffixes(wanted, parameter_names)})

    patterns = sorted({re.escape(".".join(name.split(".")[-2:])) for name in matrices})
    for values, value in ((config.rank_pattern, config.expert_r), (config.alpha_pattern, config.expert_lora_alpha)):
        if value is not None:
            values.update({pattern: value for pattern in patterns if pattern not in values})
    return config


def with_targets(config: LoraConfig, sizes: dict[str, tuple[int, float]], model: nn.Module) -> LoraConfig:
    """A plain copy that adapts just the matrices named in `sizes`, each with its rank and scale."""
    routers = {text_name(f"{n}.weight") for n, router in routers_of(model).items() if not isinstance(router, nn.Linear)}
    parameters = sorted(name for name in sizes if text_name(name) in routers or not name.endswith(".weight"))
    targets = {name if name in parameters else name.removesuffix(".weight"): size for name, size in sizes.items()}
    rank, scale = mode(sizes.values() or [(config.r, 1.0)])
    unusual = {re.escape(name): size for name, size in targets.items() if size != (rank, scale)}
    plain = LoraConfig(**{field.name: getattr(config, field.name) for field in fields(LoraConfig)})
    plain.target_modules, plain.target_parameters = targets.keys() - parameters, parameters or None
    plain.layers_to_transform = plain.layers_pattern = plain.exclude_modules = None
    plain.r, plain.lora_alpha, plain.use_rslora = rank, rank * scale, False
    plain.rank_pattern = {pattern: r for pattern, (r, _) in unusual.items()}
    plain.alpha_pattern = {pattern: r * multiplier for pattern, (r, multiplier) in unusual.items()}
    return plain


def shortened(config: LoraConfig, model: nn.Module) -> LoraConfig:
    """With whole names cut as `resolved` cuts them. PEFT would cut `mlp.up_proj` too, and then misread it."""
    modules = _suffixes(config.target_modules, [stock_name(name) for name, _ in model.named_modules()])
    parameters = _suffixes(config.target_parameters or [], [stock_name(name) for name, _ in model.named_parameters()])
    return changed(config, target_modules=modules, target_parameters=sorted(parameters) or None)


def text_name(name: str) -> str:
    return name.replace("model.language_model.", "model.")


def towers_of(model: Any) -> set[str]:
    """The names of what stands beside a multimodal model's language model, such as `visual`."""
    parts = {name for name, _ in getattr(model, "base_model", model).named_children()}
    return parts - {"language_model"} if "language_model" in parts else set()


def sparing_towers(config: LoraConfig, model: nn.Module) -> LoraConfig:
    """A config whose targets reach into a tower only if they have its name in them."""
    towers, names = towers_of(model), [stock_name(name) for name, _ in model.named_modules()]
    inside = {name: tower for name in names if (tower := name.removeprefix("model.").partition(".")[0]) in towers}
    everywhere = config.target_modules in (None, "all-linear")
    matches = {"": list(inside)} if everywhere else _matches(config, inside)
    named = {name for target, found in matches.items() for name in found if inside[name] in target}
    if not (spared := {name for found in matches.values() for name in found} - named):
        return config
    own = config.exclude_modules or ()
    own = [name for name in names if re.fullmatch(own, name)] if isinstance(own, str) else own
    return changed(config, exclude_modules={*own, *spared})


def _matches(config: LoraConfig, names: Collection[str]) -> dict[str, list[str]]:
    """What each of `target_modules` matches, excluded or not."""
    given, matches = config.target_modules or (), {}
    for target in [given] if isinstance(given, str) else given:
        trial = changed(config, target_modules=target if target is given else [target], exclude_modules=None)
        matches[target] = [name for name in names if check_target_module_exists(trial, name)]
    return matches


def check_targets(config: LoraConfig, model: nn.Module) -> None:
    """Refuse, before anything is attached, a config that would train less than it says or train wrongly."""
    if config.bias != "none":
        raise ValueError(f"bias={config.bias!r} would train the base model's biases; an adapter needs a frozen base")
    if config.layer_replication:
        raise ValueError("layer_replication is not supported on a MoeShardConfig model")
    modules = {stock_name(name): module for name, module in model.named_modules() if "lora_" not in name}
    parameters = [stock_name(name) for name, _ in model.named_parameters()]
    saved_whole = tuple(config.modules_to_save or ())
    for name, module in modules.items():
        if name.endswith(saved_whole) and any(p.dtype == torch.uint8 for p in module.parameters()):
            raise ValueError(f"{name} is packed, so it cannot be trained whole: adapt it, or load it as float")
    tied = {stock_name(name).rpartition(".")[0] for name in getattr(model, "all_tied_weights_keys", ())}
    if config.trainable_token_indices and any(name.endswith(saved_whole) for name in tied):
        raise ValueError(
            "PEFT cannot train single tokens beside a whole head that is tied to the embeddings. TRL asks for both "
            "when chat_template_path names a model: give it a .jinja file instead"
        )
    towers, excluded = towers_of(model), set(config.exclude_modules or ())
    matches = _matches(config, [n for n in modules if n not in excluded or towers.isdisjoint(n.split("."))])
    for target in config.target_parameters or ():
        matches[target] = [name for name in parameters if f".{name}".endswith(f".{target}")]
    feature, matrices = unsupported_feature(config), _expert_matrices(model)
    adapted = {name for found in matches.values() for name in found}
    # PEFT turns such a name into the experts' parameter, and may leave it among the modules too.
    served = _EXPERT_ALIASES if adapted & set(matrices) else set()
    unmatched = sorted(target for target, found in matches.items() if not found and target not in served)
    if unmatched and not config.inference_mode:
        reach = f" A target reaches into {' or '.join(sorted(towers))} only if it has that name in it."
        raise ValueError(
            f"The LoRA target {', '.join(map(repr, unmatched))} matches nothing in this model. "
            f"ExpertLoraConfig() adapts the experts and attention without naming them.{reach if towers else ''}"
        )

    for name in sorted(name for name in adapted if name not in modules or check_target_module_exists(config, name)):
        owner, _, attribute = (f"{name}.weight" if name in modules else name).rpartition(".")
        module = modules[owner]
        packed = isinstance(module, Stored) and attribute in module.layouts and module.is_packed(attribute)
        if feature and (packed or name in matrices):
            raise ValueError(f"{feature} is not supported on {name}: experts and packed layers take plain LoRA only")
        if name not in modules and isinstance(module, Stored) and name not in matrices:
            raise ValueError(f"{name} cannot go in target_parameters; name a dense layer in target_modules instead")


def _expert_matrices(model: nn.Module) -> list[str]:
    return [f"{name}.{matrix}" for name, experts in experts_of(model).items() for matrix in experts.layouts]


def changed(config: LoraConfig, **changes: Any) -> LoraConfig:
    vars(config := copy.copy(config)).update(changes)
    return config


def _suffixes(wanted: list[str], everything: list[str]) -> set[str]:
    """Short names, such as `self_attn.q_proj`, wherever they pick out nothing but what is wanted."""

    def short(name: str) -> str:
        return ".".join(name.split(".")[-2:])

    ambiguous = {short(name) for name in set(everything) - set(wanted)}
    return {name if short(name) in ambiguous else short(name) for name in wanted}
