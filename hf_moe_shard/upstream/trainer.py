"""The private names that `MoeTrainerMixin` needs in Transformers' `Trainer` and in Accelerate."""

from . import Private

_TRAINER = "transformers.trainer"
PREPARE = Private(_TRAINER, "_prepare_for_training")
RUN_EPOCH = Private(_TRAINER, "_run_epoch")
MOVE_MODEL = Private(_TRAINER, "_move_model_to_device")
CLIP = Private(_TRAINER, "_clip_grad_norm")
GRAD_NORM = Private(_TRAINER, "_get_grad_norm")
OUTPUT_DIR = Private(_TRAINER, "_get_output_dir")
SAVE_CHECKPOINT = Private(_TRAINER, "_save_checkpoint")
SAVE_OPTIMIZER = Private(_TRAINER, "_save_optimizer_and_scheduler")
LOAD_CHECKPOINT = Private(_TRAINER, "_load_from_checkpoint")
LOAD_BEST = Private(_TRAINER, "_load_best_model")
LOAD_OPTIMIZER = Private(_TRAINER, "_load_optimizer_and_scheduler")
LOAD_SCALER = Private(_TRAINER, "_load_scaler")
ALREADY_SHARDED = Private(_TRAINER, "is_distributed_loading_by_transformers")
GPU_COUNT = Private("transformers.training_args", "_n_gpu")
GENERATION_HASH = Private("transformers.generation.configuration_utils", "_original_object_hash")
PREPARED_MODELS = Private("accelerate.accelerator", "_models")
LAST_RATES = Private("torch.optim.lr_scheduler", "_last_lr")
