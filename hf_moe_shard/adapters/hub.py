"""Uploading to the Hub. Only the files that make up a model go, and they stay on disk if the upload fails."""

import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftModel

from ..parallel import is_first_rank
from .card import CARD_FILE, PICTURE_FILE, is_ours
from .saving import save_adapters

MODEL_FILES = [
    "adapter_config.json", "adapter_model.safetensors", CARD_FILE, PICTURE_FILE,
    "config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json",
    "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
]  # fmt: skip


class UploadError(OSError):
    pass


def upload(
    folder: Path, repo_id: str, files: list[str] | None, token: Any = None, private: bool | None = None, **commit: Any
) -> Any:
    """One commit of the `files` patterns in `folder`; None for all of it."""
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if (revision := commit.get("revision")) and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        kept = [] if commit.get("path_in_repo") or _may_replace_card(api, repo_id, revision) else [CARD_FILE]
        ignored = ["checkpoint-*", "_*", *kept]
        return api.upload_folder(
            repo_id=repo_id, folder_path=folder, allow_patterns=files, ignore_patterns=ignored, **commit
        )
    except Exception as error:
        retry = ["hf", "upload", repo_id, str(folder), *filter(None, [commit.get("path_in_repo")])]
        retry += [flag for flag, wanted in (("--private", private), ("--create-pr", commit.get("create_pr"))) if wanted]
        retry += ["--revision", commit["revision"]] if commit.get("revision") else []
        retry += [word for pattern in files or () if any(folder.glob(pattern)) for word in ("--include", pattern)]
        raise UploadError(
            f"The upload to {repo_id} failed: {error}\nNothing is lost: the files are in {folder}. To try again, run\n"
            f"  {shlex.join(retry)}"
        ) from error


def _may_replace_card(api: HfApi, repo_id: str, revision: str | None) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        try:
            return is_ours(Path(api.hf_hub_download(repo_id, CARD_FILE, revision=revision, cache_dir=cache)))
        except EntryNotFoundError:
            return True


def push_adapters(
    model: PeftModel,
    repo_id: str,
    *,
    commit_message: str | None = None,
    max_shard_size: Any = None,
    tags: list[str] | None = None,
    **options: Any,
) -> Any:
    """`PeftModel.push_to_hub`, for our models. Every rank of a sharded model calls it, and the first uploads."""
    if tags:
        raise ValueError("The card is generated, so add tags to its README.md on the Hub")
    folder = Path(tempfile.mkdtemp(prefix="hf-moe-shard-upload-"))
    save_adapters(
        model, folder, is_main_process=is_first_rank(), published_as=_full_name(repo_id, options.get("token"))
    )
    commit = (
        upload(folder, repo_id, None, commit_message=commit_message or "Upload adapter", **options)
        if is_first_rank()
        else None
    )
    shutil.rmtree(folder)
    return commit


def _full_name(repo_id: str, token: Any) -> str:
    """For the card's snippet. If the Hub cannot be asked, the upload will say why."""
    try:
        return repo_id if "/" in repo_id else HfApi(token=token).get_full_repo_name(repo_id)
    except Exception:
        return repo_id
