"""Image and text pairs, on a tiny model laid out as Qwen3.5 is."""

import base64
import io
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, Features, List, Value
from datasets import Image as ImageFeature
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from hf_moe_shard.cli import main
from tests.cli.test_train import first_loss
from tests.data.chats import assistant, chat_tokenizer, template, user, write_rows

PICTURES = [Image.fromarray(np.random.default_rng(n).integers(0, 255, (16, 16 * n, 3), np.uint8)) for n in (1, 2)]
PROCESSOR = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
TOKENIZER = chat_tokenizer(template("qwen3_vl"))
# AutoTokenizer builds Qwen's own class, which would look for a newline under another name.
TOKENIZER.add_tokens(["\n"])
TEXT_ONLY = [user("hi"), assistant("yo")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "base"
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 144, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
    text |= {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text |= {"shared_expert_intermediate_size": 64, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rope_parameters": rope, "initializer_range": 0.1}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{key}_token_id": TOKENIZER.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision | {"patch_size": 4}, **ids)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, save_original_format=False)
    PROCESSOR.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
@torch.no_grad()
def expected(base):
    """Stock's loss on the replies, with each example's inputs put together by hand."""
    model, losses = AutoModelForImageTextToText.from_pretrained(base, experts_implementation="eager"), []
    for picture in [*PICTURES, None]:
        pixels = dict(PROCESSOR([picture], return_tensors="pt")) if picture else {}
        image = f"<|vision_start|>{'<|image_pad|>' * (picture.width // 4)}<|vision_end|>" if picture else ""
        ids = torch.tensor(
            [TOKENIZER.encode(f"<|im_start|>user\n{image}hi<|im_end|>\n<|im_start|>assistant\nyo<|im_end|>\n")]
        )
        logits = model(ids, mm_token_type_ids=(ids == model.config.image_token_id).long(), **pixels).logits
        losses.append(F.cross_entropy(logits[0, -5:-1], ids[0, -4:]).item())
    return sum(losses) / 3


def write(form, folder):
    for number, picture in enumerate(PICTURES):
        picture.save(folder / f"{number}.png")

    def chat(part):
        return [user([part, {"type": "text", "text": "hi"}]), assistant("yo")]

    if form == "trl":
        turn = {"role": Value("string"), "content": List({"type": Value("string"), "text": Value("string")})}
        chats = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in TEXT_ONLY]] * 3
        chats[:2] = [[chat({"type": "image"})[0], chats[2][1]]] * 2
        features = Features({"messages": List(turn), "image": ImageFeature()})
        Dataset.from_dict({"messages": chats, "image": [*PICTURES, None]}, features).save_to_disk(folder / "saved")
        return str(folder / "saved")
    if form == "llama-factory":
        rows = [{"messages": [user("<image>hi"), assistant("yo")], "images": [f"{n}.png"]} for n in range(2)]
    else:
        PICTURES[1].save(encoded := io.BytesIO(), "png")
        urls = "0.png", f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        rows = [{"messages": chat({"type": "image_url", "image_url": {"url": url}})} for url in urls]
    return write_rows(folder / "data.jsonl", [*rows, {"messages": TEXT_ONLY}])


def train(base, data, folder, *flags):
    usual = ["--max_steps", "1", "--router_aux_loss_coef", "0", "--lora_r", "2"]
    main(["train", "--model", base, "--data", data, "--output", str(folder / "out"), *usual, *flags])


@pytest.mark.parametrize("form", ["openai", "trl", "llama-factory"])
def test_the_loss_is_stocks(form, base, expected, tmp_path):
    train(base, write(form, tmp_path), tmp_path)
    assert first_loss(tmp_path / "out") == pytest.approx(expected, abs=1e-4)


def test_resuming_notices_another_picture_under_the_same_name(base, tmp_path):
    train(base, data := write("openai", tmp_path), tmp_path)
    os.utime(tmp_path / "0.png", (0, 0))
    train(base, data, tmp_path, "--resume")
    PICTURES[0].rotate(90).save(tmp_path / "0.png")
    with pytest.raises(SystemExit, match="checksum of the data"):
        train(base, data, tmp_path, "--resume")


@pytest.mark.parametrize(
    ("images", "flags", "message"),
    [
        (["http://127.0.0.1:9/a.png"], [], "line 1: an image must be a local file"),
        (["absent.png"], [], "line 1: there is no image absent.png"),
        (["data.jsonl"], [], "line 1: an image cannot be read"),
        (["0.png", "1.png"], [], r"line 1: it has 2 image\(s\) in its columns, and 1 place"),
        (["0.png"], ["--max_length", "9"], "line 1: .* cut through an image"),
        (["0.png"], ["--packing"], "cannot be packed"),
    ],
)
def test_bad_input(images, flags, message, base, tmp_path):
    write("openai", tmp_path)
    data = write_rows(tmp_path / "data.jsonl", [{"messages": [user("<image>hi"), assistant("yo")], "images": images}])
    with pytest.raises(SystemExit, match=message):
        train(base, data, tmp_path, *flags)


def test_a_model_without_a_tower_names_the_row(checkpoint, tmp_path):
    with pytest.raises(SystemExit, match=r"line 1: it holds an image, and .* has no vision tower"):
        train(checkpoint(), write("openai", tmp_path), tmp_path)
