"""What the fork server imports once, for every rank of every test."""

import deepspeed  # noqa: F401
import pytest  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from trl import SFTTrainer  # noqa: F401

import hf_moe_shard.kernels.cpu  # noqa: F401
import tests.runs  # noqa: F401
