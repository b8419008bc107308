"""What ZeRO-3 keeps on a parameter and in its optimizer. Importing this module does not import DeepSpeed."""

from typing import Any

from torch import Tensor

from . import Private

_STAGE3, _PARTITION = "deepspeed.runtime.zero.stage3", "deepspeed.runtime.zero.partition_parameters"
OPTIMIZER = Private(_STAGE3, "_z3_optimizer")
RELEASE_ALL = Private(_STAGE3, "_partition_all_parameters")
SHARD = Private(_PARTITION, "ds_tensor")
SHAPE = Private(_PARTITION, "ds_shape")
GROUP = Private(_PARTITION, "ds_process_group")
USERS = Private(_PARTITION, "ds_active_sub_modules")
COMPATIBLE_OPS = Private("deepspeed.ops", "__compatible_ops__")
POSITIONS = Private(_STAGE3, "grad_position")
FLAT_COPIES = Private(_STAGE3, "fp32_partitioned_groups_flat")
CREATE_GROUPS = Private("deepspeed.utils.groups", "_create_expert_and_data_parallel")
EXPERT_GROUP = Private("deepspeed.utils.groups", "_get_expert_parallel_group")
REPLICA_GROUP = Private("deepspeed.utils.groups", "_get_expert_data_parallel_group")
FAMILY = Private(_STAGE3, "ds_zero_placement_family")
PARTITION_NAME = Private(_STAGE3, "ds_zero_partition_group_name")
PARTITION_GROUP = Private(_PARTITION, "ds_zero_partition_process_group")


def in_zero3(parameter: Tensor) -> bool:
    return hasattr(parameter, SHARD.expected)


def place_as_expert(parameter: Any, group_name: str) -> None:
    """AutoEP's placement. Without the family, gradients scale wrongly."""
    FAMILY.set(parameter, "autoep_expert")
    PARTITION_NAME.set(parameter, group_name)
    PARTITION_GROUP.set(parameter, REPLICA_GROUP(group_name))
    # Without these, rank 0's experts are broadcast.
    parameter.group_name, parameter.allreduce = group_name, False


def flat_copy(parameter: Tensor) -> tuple[Tensor, slice]:
    """The fp32 buffer that the optimizer updates, and where this rank's shard of the parameter lies in it."""
    optimizer = OPTIMIZER.of(parameter)
    group, start, length = POSITIONS.of(optimizer)[optimizer.get_param_id(parameter)]
    return FLAT_COPIES.of(optimizer)[group], slice(start, start + length)


def after_write(parameter: Any, shard: Tensor) -> None:
    """Bring the optimizer's fp32 copy, and a gathered copy, into line with a parameter's new shard."""
    if OPTIMIZER.of(parameter, None) is not None:
        flat, span = flat_copy(parameter)
        flat.detach()[span].copy_(shard)
    if parameter.numel():
        USERS.of(parameter).clear()
        parameter.partition()
