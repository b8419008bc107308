"""Compare `plan`'s peak with the measured one, for two training steps on Granite on a CPU."""

from .harness import GRANITE, apart, build_model, peak_gb, step_seconds, text_batches

SETTINGS = [
    {"tokens": 256, "expert_format": "nf4", "dense_format": "nf4", "rank": 64, "checkpointing": False},
    {"tokens": 768, "expert_format": "auto", "dense_format": "auto", "rank": 8, "checkpointing": False},
    {"tokens": 768, "expert_format": "nf4", "dense_format": "auto", "rank": 32, "checkpointing": True},
]


def measure(setting):
    from hf_moe_shard import MoeShardConfig
    from hf_moe_shard.kernels.memory import keep_heap_small
    from hf_moe_shard.training.planning import Planner, Setting

    keep_heap_small()
    model = build_model(GRANITE, setting["rank"], {name: setting[name] for name in ("expert_format", "dense_format")})
    if setting["checkpointing"]:
        model.gradient_checkpointing_enable()
    step_seconds(model, [{"input_ids": ids, "labels": ids} for ids in text_batches(2, 1, setting["tokens"])])
    planner = Planner(MoeShardConfig.from_pretrained(GRANITE))
    planned = planner.estimate(Setting(**setting, expert_rank=setting["rank"], device="cpu")).peak / 1e9
    return f"planned {planned:.2f} GB, measured {peak_gb():.2f} GB: {planned / peak_gb() - 1:+.0%}"


if __name__ == "__main__":
    for setting in SETTINGS:
        print(setting, apart(measure, setting), sep="\n  ", flush=True)
