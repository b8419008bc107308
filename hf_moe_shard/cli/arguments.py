"""The command's flags."""

import argparse
import re
from pathlib import Path
from typing import Any

from .config_file import read_flags

DTYPES = ["auto", "bfloat16", "float16", "float32"]


def parse(argv: list[str]) -> tuple[str, argparse.Namespace, list[str]]:
    """The subcommand, its options, and the flags that `train` passes on to the trainer."""
    parser = argparse.ArgumentParser("hf-moe-shard", description="Fine-tune and run Mixture-of-Experts models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (add_flags, summary) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    if argv[:1] == ["train"]:
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--config")
        if path := early.parse_known_args(argv)[0].config:
            argv = ["train", *read_flags(Path(path)), *argv[1:]]
    options, rest = parser.parse_known_args(argv)
    options.argv = argv
    if rest and options.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if (getattr(options, "model", None) or "").lower().endswith(".gguf"):
        options.model, options.gguf_file = str(Path(options.model).absolute().parent), Path(options.model).name
    if any((rank := getattr(options, name, None)) is not None and rank < 1 for name in ("lora_r", "expert_r")):
        raise ValueError("A rank must be at least 1")
    if getattr(options, "full_finetune", False) and "nf4" in (options.expert_format, options.dense_format):
        raise ValueError("--full_finetune trains float weights, so it cannot be combined with nf4")
    if options.command == "train" and options.full_finetune and options.adapter:
        raise ValueError("--full_finetune has no adapter to go on from: merge --adapter into its base first")
    if options.command == "train" and options.eval_split and not options.eval_data:
        options.eval_data = None if options.eval_fraction else options.data
    if getattr(options, "full_finetune", False) and options.dtype == "auto":
        # Unless told otherwise, the result keeps the precision that it was trained in.
        options.dtype = "float32"
    return options.command, options, rest


def _flag(group: Any, name: str, help: str, *aliases: str, **settings: Any) -> None:
    if settings.get("type") is bool:
        settings |= {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    if "default" in settings:
        help += " (default: %(default)s)"
    spellings = dict.fromkeys(f"--{form}" for word in (name, *aliases) for form in (word, word.replace("_", "-")))
    group.add_argument(*spellings, dest=name, help=help, **settings)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() in ("true", "yes", "1")


def _loading(parser: argparse.ArgumentParser) -> None:
    group, formats = parser.add_argument_group("loading"), ["auto", "float", "nf4"]
    _flag(group, "expert_format", "how to hold the experts; auto keeps what is stored", choices=formats, default="auto")
    _flag(group, "dense_format", "the same for attention and shared experts", choices=formats, default="auto")
    _flag(group, "nf4_block_size", "values per scale (default: 64)", type=int)
    _flag(group, "nf4_double_quant", "quantize the scales too", type=bool)
    _flag(group, "dtype", "the dtype to compute in", choices=DTYPES, default="auto")
    _flag(group, "gguf_file", "the GGUF file to read from the model's repo or folder")
    _flag(group, "revision", "the model's revision on the Hub")
    _flag(group, "base_id", "the base's name in adapters, if not the Hub id or the folder's name")


def _train(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Any field of TRL's SFTConfig, and so of TrainingArguments, is a flag too: --learning_rate, --max_steps, "
        "--num_train_epochs, --per_device_train_batch_size, --max_length, --push_to_hub and the rest."
    )
    _flag(parser, "model", "a Hub id, a folder or a .gguf file", "model_name_or_path", required=True)
    _flag(parser, "output", "the folder for the adapter and its checkpoints", "output_dir", required=True)
    _flag(parser, "dry_run", "show what would be learned, and load no weights", type=bool)
    _flag(parser, "config", "a YAML file of any of these flags; the command line overrides it")
    _flag(parser, "resume", "go on from the last checkpoint in --output", type=bool)
    _data(parser.add_argument_group("data"))
    memory = parser.add_argument_group("memory")
    _flag(memory, "max_memory", "GiB on the device that computes, such as 6GB (default: what is free)", type=_gibibytes)
    _flag(memory, "skip_memory_check", "start even if the run is estimated not to fit", type=bool)
    _offloading(memory, "if the run would not fit otherwise")
    _loading(parser)
    lora = parser.add_argument_group("adapter")
    _flag(lora, "adapter", "an earlier adapter to go on from, which keeps its rank and targets")
    _adapter_size(lora)
    _flag(lora, "lora_alpha", "alpha (default: twice the rank)", type=float)
    _flag(lora, "lora_dropout", "dropout on the adapter's input", type=float, default=0.0)
    _flag(lora, "use_rslora", "scale by alpha over the rank's square root", type=bool)
    _flag(lora, "target_router", "adapt the routers too", type=bool)
    _flag(lora, "target_modules", "dense layers to adapt, or all-linear (default: attention)", nargs="*")
    _flag(lora, "target_experts", "adapt the experts; false leaves only attention", type=bool, default=True)
    _flag(lora, "modules_to_save", "layers to train whole, such as embed_tokens and lm_head", nargs="+")
    _flag(lora, "special_tokens", "tokens to add to the tokenizer, whose embeddings then train", nargs="+")
    ranks = parser.add_argument_group("several ranks, under torchrun or accelerate launch")
    _flag(ranks, "expert_parallel_size", "ranks to split each layer's experts over", type=int, default=1)
    _flag(ranks, "engine", "what shards the rest", choices=["auto", "zero3", "fsdp2"], default="auto")
    _flag(ranks, "whole_layers", "MoE layers to keep whole on every rank", type=int, nargs="*")


def _data(group: Any) -> None:
    _flag(group, "data", "files, folders, globs or Hub datasets", "dataset_name", nargs="+", required=True)
    _flag(group, "split", "a split of --data, or a slice such as train[:90%%] (default: train)")
    held_out = group.add_mutually_exclusive_group()
    _flag(held_out, "eval_data", "held-out data, in any of the same forms", nargs="+")
    _flag(held_out, "eval_fraction", "hold out this share of --data", type=_fraction)
    _flag(group, "eval_split", "a split of --eval_data, or a slice (default: test)")
    _flag(group, "dataset_config", "a Hub dataset's subset")
    _flag(group, "encoding", "of the text files", type=_encoding, default="utf-8")
    _flag(group, "ignore_columns", "columns to leave unread", nargs="+")
    _flag(group, "assistant_only_loss", "learn only the assistant's turns (default: in conversations)", type=bool)
    _flag(group, "template_marks", "find those turns by the template's {%% generation %%} marks", type=bool)


def _fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 0 and below 1")
    return float(text)


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError as error:
        raise argparse.ArgumentTypeError(error) from None
    return text


def _plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a folder or a .gguf file")
    _flag(parser, "gpus", "how many", type=int, default=1)
    _flag(parser, "cpu", "plan for one CPU process instead", "use_cpu", type=bool)
    _flag(parser, "max_memory", "GiB on each, such as 24GB (with --cpu: what is free)", "gpu_memory", type=_gibibytes)
    _flag(parser, "host_memory", "GiB of RAM, for offloaded experts (default: this machine's)", type=_gibibytes)
    _flag(parser, "optim", "the optimizer, as TrainingArguments names it", default="adamw_torch_fused")
    _offloading(parser, "if nothing fits otherwise")
    _flag(parser, "max_length", "tokens in an example", type=int, default=2048)
    _flag(parser, "batch_size", "examples in one rank's batch", "per_device_train_batch_size", type=int, default=1)
    _flag(parser, "gradient_checkpointing", "compute layers again in backward (default: as needed)", type=bool)
    _adapter_size(parser.add_argument_group("adapter"))
    _loading(parser)


def _gibibytes(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+) *(?:([mgt])i?b?)?", text.lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"expected a size above 0, such as 6GB or 1500MB, not {text!r}")
    return float(found[1]) * {"m": 1 / 1024, "t": 1024}.get(found[2], 1)


def _offloading(group: Any, default: str) -> None:
    _flag(group, "offload_experts", f"fetch the experts a layer at a time (default: {default})", type=bool)
    _flag(group, "offload_folder", "where to write offloaded experts that must be packed or rearranged")


def _adapter_size(group: Any) -> None:
    _flag(group, "lora_r", "rank", "rank", type=int, default=16)
    _flag(group, "expert_r", "the experts' rank, if it differs; their alpha changes in proportion", type=int)
    _flag(group, "full_finetune", "train the float weights themselves, with no adapter", type=bool)


def _chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a folder or a .gguf file")
    _flag(parser, "adapter", "an adapter's folder or Hub id")
    _flag(parser, "prompt", "answer this and exit")
    _flag(parser, "system", "the system message")
    _flag(parser, "max_new_tokens", "the longest reply", type=int, default=1024)
    _flag(parser, "context_length", "the longest chat (default: the model's)", type=int)
    _offloading(parser, "no")
    sampling = parser.add_argument_group("sampling")
    _flag(sampling, "temperature", "0 is greedy", type=float, default=0.0)
    _flag(sampling, "top_k", "keep this many tokens", type=int)
    _flag(sampling, "top_p", "keep this much probability", type=float)
    _flag(sampling, "min_p", "drop tokens under this share of the likeliest one's probability", type=float)
    _flag(sampling, "repetition_penalty", "above 1 discourages tokens already seen", type=float)
    _flag(sampling, "seed", "makes sampling repeatable", type=int)
    _loading(parser)


def _adapter_and_output(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("adapter", help="a folder or a Hub id")
    _flag(parser, "output", output, required=True)
    _flag(parser, "model", "the base: a Hub id, a folder or a .gguf file (default: the one that the adapter names)")
    _flag(parser, "overwrite", "replace what is at --output", type=bool)
    _loading(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    _adapter_and_output(parser, "a folder for vLLM, or a .gguf file for llama.cpp")
    _flag(parser, "format", "what to write (default: by the name of --output)", "to", choices=["vllm", "gguf"])


_COMMANDS = {
    "train": (_train, "fine-tune a model with a LoRA on every expert"),
    "plan": (_plan, "estimate memory and traffic from the config, and suggest a command that fits"),
    "chat": (_chat, "talk to a model, with or without an adapter"),
    "merge": (
        lambda parser: _adapter_and_output(parser, "the folder to write"),
        "add an adapter into its base, as a stock checkpoint",
    ),
    "export": (_export, "write an adapter for vLLM or llama.cpp"),
}
