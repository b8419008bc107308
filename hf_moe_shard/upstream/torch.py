"""Private names of PyTorch."""

from . import Private

_MODULE = "torch.nn.modules.module"
FORWARD_HOOKS = Private(_MODULE, "_forward_pre_hooks"), Private(_MODULE, "_forward_hooks")
BACKWARD_HOOKS = Private(_MODULE, "_backward_pre_hooks"), Private(_MODULE, "_backward_hooks")
GLOBAL_FORWARD_HOOKS = Private(_MODULE, "_global_forward_pre_hooks"), Private(_MODULE, "_global_forward_hooks")
VERSION = Private("torch.autograd.graph", "_version")
"""A tensor's count of in-place writes."""
IS_REPLICA = Private(_MODULE, "_is_replica")
ASSERT_ASYNC = Private("torch.overrides", "_assert_async")
FLASH_ATTENTION = Private("torch.nn.attention.varlen", "_flash_attention_forward")
"""The operator under `varlen_attn`, which has no dropout and whose arguments differ between releases."""
LAST_RATES = Private("torch.optim.lr_scheduler", "_last_lr")
APPLY_TO_TENSORS = Private(_MODULE, "_apply")
"""What a module's `to`, `cuda` and `float` all call."""
AUTOGRAD_ENGINE = Private("torch.autograd.variable", "_execution_engine")
