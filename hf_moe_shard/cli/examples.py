"""The data that `train`'s flags name: preparing it, showing it, and telling whether a checkpoint was trained on it."""

import copy
import json
import logging
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from trl import pack_dataset
from trl.chat_template_utils import get_training_chat_template, has_generation_markers

from .. import models
from ..data.examples import Columns
from ..data.images import Vision
from ..data.prepared import Prepared, prepare
from ..data.sources import Source
from ..data.tokens import IGNORED, Encoder
from ..parallel import is_first_rank
from ..training.checkpoints import RUN_FILE

SHOWN_EXAMPLES = 3


class Data:
    """`train` and `held_out` tokens. On resuming, the template writes the date that it wrote before."""

    def __init__(self, options: Namespace, args: Any, tokenizer: Any, checkpoint: str | None) -> None:
        self.args, run = args, Path(checkpoint or "", RUN_FILE)
        saved = json.loads(run.read_bytes())["data"] if checkpoint and run.exists() else {}
        self.day = date.fromisoformat(saved["date"]) if "date" in saved else date.today()
        if args.packing and not args.max_length:
            raise ValueError("--packing needs a --max_length to fill")
        self.encoder = _encoder(options, args, tokenizer, self.day)
        self.train = self._prepare(options, options.data, options.split, "train")
        self.held_out = options.eval_data and self._prepare(options, options.eval_data, options.eval_split, "test")
        if options.eval_fraction:
            self.train, self.held_out = self.train.hold_out(options.eval_fraction, args.data_seed or args.seed)
        if args.shuffle_dataset:
            # The order in which release 0.2.0's checkpoints were trained.
            self.train.rows = np.random.default_rng(args.seed).permutation(self.train.rows)
        self.parts = {"train": self.train} | ({"eval": self.held_out} if self.held_out else {})
        self.has_images = any(part.has_images for part in self.parts.values())
        for name, part in self.parts.items():
            if not part["learned"].any():
                advice = "raise --max_length" if len(part.rows) else "lower --eval_fraction"
                raise ValueError(f"No {name} example has anything to learn in its {args.max_length} tokens: {advice}")
            if unused := sorted({column for columns in set(part["unused"]) for column in columns.splitlines()}):
                say(f"{name}: these columns are not used: {', '.join(unused)}")
        if self.held_out and (seen := np.isin(self.held_out["example"], self.train["example"])).any():
            if seen.all() and options.eval_split:
                raise ValueError(f"--eval_split {options.eval_split} is training data: use --eval_fraction, or slices")
            say(f"{np.count_nonzero(seen & self.held_out['first']):,} held-out examples are also trained on")
        if self.has_images and (args.packing or args.eval_packing or args.padding_free):
            raise ValueError("Examples with images cannot be packed: leave out --packing and --padding_free")
        if "checksum of the tokens" in saved and not args.ignore_data_skip:
            _check_like_release_0_2(self.train, saved["checksum of the tokens"])

    def describe(self) -> dict[str, str]:
        return {"checksum of the data": self.train.checksum(), "date": self.day.isoformat()}

    def row_lengths(self) -> tuple[int, int]:
        """The tokens in a typical row of a batch, and in the longest."""
        lengths, args = self.train["length"], self.args
        typical = lengths.sum() // args.per_device_train_batch_size if args.packing else lengths.mean()
        longest = int(min(lengths.sum() if args.packing else lengths.max(), args.max_length or np.inf))
        return min(int(typical), longest), longest

    def show(self) -> None:
        """Print a few sequences, with what is learned between marks, and then the counts."""
        opening, closing = ("\033[1;32m⟦", "⟧\033[0m") if sys.stdout.isatty() else ("⟦", "⟧")
        rows = self.train.rows[self.train["learned"] > 0]
        for index in np.unique(rows[np.linspace(0, len(rows) - 1, SHOWN_EXAMPLES, dtype=int)]):
            row, text = self.train.table[int(index)], ""
            pairs = zip(row["input_ids"], [IGNORED, *row["labels"][1:]], strict=True)
            for learned, run in groupby(pairs, lambda pair: pair[1] != IGNORED):
                ids = [pair[learned] for pair in run]
                piece = self.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                # A control character in the data would act on the terminal.
                piece = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in piece)
                text += opening + piece + closing if learned else piece
            print(f"--- {row['where']}{' (cut)' * row['cut']}\n{text}\n")
        print("What is ⟦between these⟧ is learned.", *self.counts(), sep="\n")

    def counts(self) -> Iterator[str]:
        for name, part in self.parts.items():
            kept, examples = part["learned"] > 0, part["first"].sum()
            sequences = f" in {len(kept):,} sequences" if len(kept) > examples else ""
            yield (
                f"{name}: {examples:,} examples{sequences}, {part['length'][kept].sum():,} tokens, "
                f"{part['learned'].sum():,} trained; {(part['cut'] & kept).sum():,} cut and {(~kept).sum():,} dropped "
                f"at --max_length {self.args.max_length}"
            )

    def datasets(self) -> Iterator[Any]:
        """For the trainer, packed and shuffled as `SFTTrainer` would."""
        args = self.args
        for part, packs in zip(self.parts.values(), (args.packing, args.eval_packing), strict=False):
            dataset = part.dataset(keep_unlearned=packs)
            if packs:
                dataset = dataset.shuffle(args.seed) if args.shuffle_dataset else dataset
                dataset = pack_dataset(dataset, args.max_length, args.packing_strategy)
            yield dataset.shuffle(args.seed) if args.shuffle_dataset else dataset

    def _prepare(self, options: Namespace, names: list[str], split: str | None, role: str) -> Prepared:
        args, columns = self.args, Columns(self.args.dataset_text_field, tuple(options.ignore_columns or ()))
        limit, packs = args.max_length, args.packing if role == "train" else args.eval_packing
        keep = slice(-limit, None) if limit and args.truncation_mode == "keep_end" and not packs else slice(limit)
        keep = slice(None) if packs and args.packing_strategy != "bfd" else keep
        source = Source(names, split, role, options.dataset_config, options.encoding, columns)
        return prepare(source, self.encoder, keep, args.dataset_num_proc, args.disable_tqdm)


def _check_like_release_0_2(train: Prepared, saved: str) -> None:
    checksum = 0
    for labels in train.dataset(keep_unlearned=True)["labels"]:
        checksum = zlib.crc32(repr(labels).encode(), checksum)
    if f"{checksum:08x}" != saved:
        raise ValueError(
            "Release 0.2.0 trained this checkpoint on other tokens than these. For the same loss, add "
            "`--assistant_only_loss false`, or `--template_marks` if that run had --assistant_only_loss. "
            "`--ignore_data_skip true` goes on with these tokens, from their start."
        )


def _encoder(options: Namespace, args: Any, tokenizer: Any, day: date) -> Encoder:
    """With a copy of the tokenizer, changed as `SFTTrainer` will change the model's."""
    path, marks = args.chat_template_path, options.template_marks
    tokenizer = copy.deepcopy(tokenizer) if path or args.eos_token or marks else tokenizer
    tokenizer.eos_token = args.eos_token or tokenizer.eos_token
    if path and Path(path).is_file():
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        other, known = models.load_tokenizer(path), tokenizer.get_vocab()
        tokenizer.add_tokens([token for token in other.added_tokens_decoder.values() if token.content not in known])
        tokenizer.chat_template, tokenizer.eos_token = other.get_chat_template(), other.eos_token
    if marks is None:
        marks = bool(path) and has_generation_markers(tokenizer.chat_template)
    elif marks:
        marked = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        tokenizer.chat_template = marked or tokenizer.chat_template
    vision = Vision(options.model, options.revision, tokenizer, options.gguf_file)
    return Encoder(tokenizer, vision, day, options.assistant_only_loss, args.completion_only_loss, marks)


def say(*lines: str) -> None:
    for line in lines if is_first_rank() else ():
        logging.getLogger(__name__).info(line)
