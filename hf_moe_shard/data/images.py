"""Images in examples. They come from local files, data URLs or a dataset's own bytes, and never from the network."""

import base64
import copy
import io
import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PROCESSOR_MAPPING, AutoConfig

Image = dict[str, Any]
"""Its `bytes`, or else its `path`."""


def locate(given: Any, folder: str) -> Image:
    """A relative path starts from the data file's folder, or else from the working one."""
    if isinstance(given, dict):
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, str) and given.startswith("data:"):
        given = base64.b64decode(given.partition(",")[2])
    if isinstance(given, bytes):
        return {"bytes": given}
    if not isinstance(given, str) or "://" in (given := given.removeprefix("file://")):
        raise ValueError(f"an image must be a local file or a data URL, as nothing is downloaded; found {given!r:.80}")
    path = Path(folder, given) if Path(folder, given).is_file() else Path(given).absolute()
    if not path.is_file():
        raise ValueError(f"there is no image {given}, in {folder} or the working folder")
    return {"path": str(path)}


def contents(image: Image) -> bytes:
    return image.get("bytes") or Path(image["path"]).read_bytes()


class Vision:
    """A checkpoint's processor, which is loaded when the first image is met."""

    def __init__(self, model: str, revision: str | None, tokenizer: Any, gguf_file: str | None = None) -> None:
        self.model, self.revision, self.tokenizer, self.gguf_file = model, revision, tokenizer, gguf_file

    @cached_property
    def processor(self) -> Any:
        options = {"revision": self.revision, "trust_remote_code": False}
        kind = None if self.gguf_file else type(AutoConfig.from_pretrained(self.model, **options))
        if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or kind not in PROCESSOR_MAPPING:
            raise ValueError(f"it holds an image, and {self.gguf_file or self.model} has no vision tower")
        # The parts for video and sound stay out, as they need torchvision and more.
        stock = PROCESSOR_MAPPING[kind]
        lean: Any = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
        parts: dict[str, Any] = {name: False for name in stock.get_attributes() if name != "image_processor"}
        return lean.from_pretrained(self.model, **options, **parts | {"tokenizer": copy.deepcopy(self.tokenizer)})

    def stamp(self, path: str | None) -> str:
        """What changes whenever an image's tokens may have: its file, if it has one, and the processor's settings."""
        file = path and os.path.isfile(path) and (os.path.getsize(path), os.path.getmtime(path))
        return f"{file} {self._settings:08x}"

    @cached_property
    def _settings(self) -> int:
        return zlib.crc32(self.processor.image_processor.to_json_string().encode())

    def expansions(self, text: str, images: list[Image]) -> list[tuple[int, int, str]]:
        """The start and end of each image's placeholder in the text, and the tokens that take its place."""
        output = self.processor(text=[text], images=[_opened(images)], return_text_replacement_offsets=True)
        return [(*found["span"], found["replacement"]) for found in output["text_replacement_offsets"][0]]

    def add_pixels(self, collate: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """`collate(rows)`, with the tower's inputs."""
        batch = collate(rows)
        if images := [_opened(row["image_files"]) for row in rows if row["image_files"]]:
            batch = dict(self.processor(images=images, return_tensors="pt")) | batch
            if self.processor.return_mm_token_type_ids:
                kinds = self.processor.create_mm_token_type_ids(batch["input_ids"].tolist())
                batch["mm_token_type_ids"] = torch.tensor(kinds)
        return batch


def _opened(images: list[Image]) -> list[Any]:
    from PIL import Image, ImageOps

    try:
        return [ImageOps.exif_transpose(Image.open(io.BytesIO(contents(image)))).convert("RGB") for image in images]
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"an image cannot be read ({error})") from None
