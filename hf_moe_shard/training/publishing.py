"""The trainer's card and uploads. Stock uploads the whole output folder, with the pickled arguments and their token."""

import logging
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..adapters.hub import MODEL_FILES, UploadError, upload
from .resuming import Resuming

logger = logging.getLogger(__name__)


class Publishing(Resuming):
    hub_model_id: str | None
    _uploader: ThreadPoolExecutor | None = None
    _latest_upload: Future | None = None

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """An adapter's card is written whenever it is saved."""
        if not hasattr(self.model, "peft_config"):
            super().create_model_card(*args, **kwargs)  # type: ignore[misc]

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().init_hf_repo(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            raise UploadError(
                f"The Hub repo cannot be written to; run `hf auth login` with a write token. {error}"
            ) from error

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Every rank calls this. The model is saved before the Hub is reached, so a failure loses nothing."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)  # type: ignore[attr-defined]
        self.hub_model_id = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        self.save_model(_internal_call=True)
        if self.args.process_index:
            return None
        self.create_model_card(**card)
        options = {"token": token, "revision": revision, "private": private, "commit_message": commit_message}
        done = self._queue(self._upload, Path(self.args.output_dir), self._model_files(), **options)
        return done.result() if blocking else done

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.process_index or self.args.hub_strategy == "end":
            return
        if self._latest_upload and self.args.hub_strategy != "all_checkpoints" and not self.args.hub_always_push:
            # This checkpoint supersedes one that is still waiting for its turn.
            self._latest_upload.cancel()
        # Links outlive the checkpoint's rotation, and cost no space.
        held = Path(self.args.output_dir, "_uploads", Path(checkpoint_folder).name)
        shutil.copytree(checkpoint_folder, held, copy_function=_link, dirs_exist_ok=True)
        self._latest_upload = self._queue(self._upload_checkpoint, held, self.state.global_step)
        self._latest_upload.add_done_callback(lambda _: shutil.rmtree(held, ignore_errors=True))

    def _upload_checkpoint(self, folder: Path, step: int) -> None:
        places = {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}
        try:
            self._upload(folder, self._model_files(), commit_message=f"Training in progress, step {step}")
            if place := places.get(self.args.hub_strategy.value):
                self._upload(folder, None, commit_message=f"Checkpoint, step {step}", path_in_repo=place)
        except UploadError as error:
            logger.warning(f"Step {step} was saved but not uploaded, and training goes on: {error.__cause__}")

    def _finish_current_push(self) -> None:
        if self._uploader:
            self._uploader.submit(lambda: None).result()

    def _model_files(self) -> list[str]:
        named = getattr(self.model, "peft_config", ())
        return [*MODEL_FILES, *(f"{name}/adapter_*" for name in named if name != "default")]

    def _queue(self, *job: Any, **options: Any) -> Future:
        self._uploader = self._uploader or ThreadPoolExecutor(1)
        return self._uploader.submit(*job, **options)

    def _upload(self, folder: Path, files: list[str] | None, **options: Any) -> Any:
        usual = {
            "token": self.args.hub_token,
            "revision": self.args.hub_revision,
            "private": self.args.hub_private_repo,
        }
        return upload(
            folder, str(self.hub_model_id), files, **usual | {k: v for k, v in options.items() if v is not None}
        )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
