"""An adapter's model card. It is made from the contract and from numbers, so no path, token or example can reach it."""

import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from ..experts import Experts
from ..formats import NF4
from ..models.pooling_mark import stock_loads
from ..models.structure import stored_matrices
from .config import towers_of
from .contract import Contract, needed_changes
from .merging import STOCK_DIFFERS

CARD_FILE, PICTURE_FILE = "README.md", "routing.svg"
_MARK = "<!-- Written by hf-moe-shard."


@dataclass
class TrainingRecord:
    """What a trainer leaves on the model for its card."""

    figures: dict[str, float] = field(default_factory=dict)
    picture: str | None = None


def is_ours(card: Path) -> bool:
    """A card that someone else wrote or has taken over is never replaced."""
    return not card.exists() or _MARK.encode() in card.read_bytes()


def write_card(folder: Path, base: Any, contract: Contract, name: str, subfolder: str | None = None) -> None:
    """`name` is the adapter's Hub id or its folder's name."""
    record: TrainingRecord = getattr(base, "training_record", TrainingRecord())
    if hasattr(base, "score"):
        auto_class, task = "AutoModelForSequenceClassification", "text-classification"
    elif base.get_output_embeddings() is None:
        auto_class, task = "AutoModel", "feature-extraction"
    elif base.config.text_part_only or towers_of(base):
        auto_class, task = "AutoModelForImageTextToText", "image-text-to-text"
    else:
        auto_class = "AutoModelForSeq2SeqLM" if base.config.is_encoder_decoder else "AutoModelForCausalLM"
        task = "text-generation"
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", contract["base_id"], re.ASCII) is not None
    rows: Counter[tuple] = Counter()
    for matrix, target in contract["targets"].items():
        short, format = ".".join(re.sub(r"^.*?\.\d+\.", "", matrix).split(".")[-3:]), target["format"]
        stored = format.get("dtype") or format.get("type") or format["name"]
        rows[short.removesuffix(".weight"), stored, target["rank"], f"{target['scale']:.4g}"] += 1
    template = jinja2.Template(files(__package__).joinpath("card_template.md").read_text(encoding="utf-8"))
    text = template.render(
        name=_as_text(name.rpartition("/")[2]),
        base_id=_as_text(contract["base_id"]),
        targets=[(_as_text(matrix), count, *rest) for (matrix, *rest), count in rows.items()],
        auto_class=auto_class,
        base_literal=repr(contract["base_id"]),
        adapter_literal=repr(name) + (f", subfolder={subfolder!r}" if subfolder else ""),
        vocabulary=base.loaded_embeddings.resized(base.config) and base.config.get_text_config().vocab_size,
        options="".join(f", {key}={value!r}" for key, value in _loading_options(base, contract, on_hub).items()),
        on_hub=on_hub,
        stock_loads=stock_loads(contract),
        stock_differs=STOCK_DIFFERS.get(base.config.model_type),
        changes=needed_changes(contract["config"]),
        figures={label: f"{x:,}" if isinstance(x, int) else f"{x:.4g}" for label, x in record.figures.items()},
        picture=record.picture and PICTURE_FILE,
    )
    lineage = {"base_model": contract["base_id"], "base_model_relation": "adapter"} if on_hub else {}
    data = ModelCardData(library_name="peft", pipeline_tag=task, tags=["lora", "moe", "hf-moe-shard"], **lineage)
    (folder / CARD_FILE).write_text(f"---\n{data.to_yaml()}\n---\n\n{text.rstrip()}\n", encoding="utf-8")
    if record.picture:
        (folder / PICTURE_FILE).write_text(record.picture, encoding="utf-8")


def _loading_options(base: Any, contract: Contract, on_hub: bool) -> dict[str, Any]:
    chosen = {"revision": contract["base_revision"] if on_hub else None, "gguf_file": contract["gguf_file"]}
    if contract["base_subfolder"] != ".":
        chosen["subfolder"] = contract["base_subfolder"]
    chosen |= {name: getattr(base.config, name) for name in ("expert_format", "dense_format")}
    for _, module, attribute in stored_matrices(base):
        # The base may have been reopened from a packed save, with no options.
        if isinstance(format := module.layouts[attribute][0], NF4):
            chosen["expert_format" if isinstance(module, Experts) else "dense_format"] = "nf4"
            chosen |= {f"nf4_{key}": value for key, value in asdict(format).items() if value != getattr(NF4, key)}
    if hasattr(base, "score"):
        chosen |= {"num_labels": base.config.num_labels, "pooling": base.config.pooling}
    return {name: value for name, value in chosen.items() if value not in (None, "auto")}


def _as_text(text: str) -> str:
    return re.sub(r"[^\w ./-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
