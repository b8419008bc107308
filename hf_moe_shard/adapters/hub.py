"""Uploading to the Hub. Only the files that make up a model go, and they stay on disk if the upload fails."""

import json
import os
import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError
from peft import PeftModel

from ..models.model import WEIGHT_FILES
from ..parallel import is_first_rank
from .card import CARD_FILE, PICTURE_FILE, is_ours
from .folder import COMPANION_FILES, CONFIG_FILE, WEIGHTS_FILE
from .saving import save_adapters

MODEL_FILES = [CONFIG_FILE, WEIGHTS_FILE, CARD_FILE, PICTURE_FILE, "config.json", *WEIGHT_FILES, *COMPANION_FILES]


class UploadError(OSError):
    pass


def upload(folder: Path, repo_id: str, token: Any = None, private: bool | None = None, **commit: Any) -> Any:
    """Commit a folder that was made to be uploaded, and remove it if that succeeds."""
    api, revision, place = HfApi(token=token), commit.get("revision"), commit.get("path_in_repo")
    for path in [*folder.rglob("*config.json"), *folder.glob("trainer_state.json")]:
        text = json.dumps(json.loads(path.read_bytes(), object_hook=_without_local_paths), indent=2, ensure_ascii=False)
        # It may be a link to the user's own file.
        path.unlink()
        path.write_text(text + "\n", encoding="utf-8")
    ignored = ["training_args.bin", *([] if place else [CARD_FILE])]
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision and not revision.startswith("refs/pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        if not place and _may_replace_card(api, repo_id, revision):
            ignored.remove(CARD_FILE)
        done = api.upload_folder(repo_id=repo_id, folder_path=folder, ignore_patterns=ignored, **commit)
    except Exception as error:
        retry = ["hf", "upload", repo_id, str(folder), *filter(None, [place])]
        retry += [flag for flag, wanted in (("--private", private), ("--create-pr", commit.get("create_pr"))) if wanted]
        retry += ["--revision", revision] if revision else []
        retry += ["--exclude", CARD_FILE] if CARD_FILE in ignored else []
        raise UploadError(
            f"The upload to {repo_id} failed: {error}\nNothing is lost: the files are in {folder}. To try again, run\n"
            f"  {shlex.join(retry)}"
        ) from error
    shutil.rmtree(folder)
    return done


def _without_local_paths(fields: dict[str, Any]) -> dict[str, Any]:
    for key, value in fields.items():
        named = key.endswith(("path", "_file", "_dir", "_checkpoint")) and isinstance(value, str)
        if named and (key == "best_model_checkpoint" or os.path.isabs(value) or os.path.exists(value)):
            fields[key] = Path(value).name
    return fields


def _may_replace_card(api: HfApi, repo_id: str, revision: str | None) -> bool:
    """Only the Hub's own answer means that there is no card. Any other failure fails the upload."""
    with tempfile.TemporaryDirectory() as cache:
        try:
            return is_ours(Path(api.hf_hub_download(repo_id, CARD_FILE, revision=revision, cache_dir=cache)))
        except RemoteEntryNotFoundError:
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
    folder, published_as = Path(tempfile.mkdtemp(prefix="hf-moe-shard-upload-")), repo_id
    if "/" not in repo_id:
        # For the card's snippet. If the Hub cannot be asked, the upload will say why.
        with suppress(Exception):
            published_as = HfApi(token=options.get("token")).get_full_repo_name(repo_id)
    save_adapters(model, folder, is_main_process=is_first_rank(), published_as=published_as)
    if not is_first_rank():
        return folder.rmdir()
    return upload(folder, repo_id, commit_message=commit_message or "Upload adapter", **options)
