"""Which of a server's models have selected us."""

from typing import Any

from metashuffle_plugin.hosts.engines import NAME, SGLANG

# The arguments that name the runner of the served model, and of a speculative draft.
TARGET, DRAFT = "moe_runner_backend", "speculative_moe_runner_backend"
# Set on the `ServerArgs` record: those of the two whose model has been left to SGLang.
DECLINED = "_metashuffle_declined"


def selections(server_args: Any) -> list[str]:
    """Which of TARGET and DRAFT name us."""
    declined = getattr(server_args, DECLINED, ())
    named = (field for field in (TARGET, DRAFT) if getattr(server_args, field, None) == NAME)
    return [field for field in named if field not in declined]


def selected(*, draft: bool) -> bool:
    """Whether we serve the target model of this worker, or its draft."""
    from sglang.srt.runtime_context import get_server_args

    server_args = get_server_args()
    return serves_draft(server_args) if draft else TARGET in selections(server_args)


def named_for_target() -> bool:
    """Whether we serve the target model, or have left it to a release of SGLang that we know."""
    import sglang
    from sglang.srt.runtime_context import get_server_args

    named = getattr(get_server_args(), TARGET, None) == NAME
    return named and SGLANG.refusal(sglang.__version__) is None


def selected_for_next_layer() -> bool:
    """Those who have not named us may have any release of SGLang, so that is asked first."""
    if not (selected(draft=False) or selected(draft=True)):
        return False
    from sglang.srt.layers.moe.fused_moe_triton.layer import is_draft_moe_model

    return selected(draft=is_draft_moe_model())


def serves_draft(server_args: Any) -> bool:
    name = getattr(server_args, DRAFT, None) or getattr(server_args, TARGET, None)
    return name == NAME and DRAFT not in getattr(server_args, DECLINED, ())
