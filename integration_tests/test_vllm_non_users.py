"""Someone who installs us and does not select us sees no change.

Each test has a fresh interpreter, since what matters is what gets imported.
"""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from checkpoints import Model, write_config


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=Path(__file__).parent,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_register_imports_nothing_heavy_and_may_be_repeated():
    run("""
        import sys
        from metashuffle_plugin.vllm import register

        register()
        finders = list(sys.meta_path)
        register()
        assert sys.meta_path == finders
        assert not {"torch", "triton", "vllm", "metashuffle_kernels"} & set(sys.modules)
    """)


@pytest.mark.parametrize("selected", [False, True])
def test_missing_internals_raise_nothing_and_are_explained_only_to_users(selected):
    script = """
        import sys
        import types
        from metashuffle_plugin.vllm import register

        sys.modules["vllm.config.kernel"] = types.ModuleType("vllm.config.kernel")
        register()
    """
    done = run(script, "--moe-backend", "metashuffle" if selected else "auto")
    assert ("cannot attach to vLLM" in done.stderr and "vllm==0.35" in done.stderr) == selected
    assert selected or done.stderr == ""


def test_auto_picks_what_it_picked_before_and_loads_none_of_our_kernels(tmp_path):
    script = """
        import os
        import sys

        os.environ["VLLM_PLUGINS"] = ""  # We register by hand, halfway through.
        import pytest
        import vllm_blocks
        from metashuffle_plugin.vllm import register

        def choice(folder, backend="auto"):
            config = vllm_blocks.engine_config(folder, moe_backend=backend)
            layer = vllm_blocks.bare_layer(config, quant_config=config.quant_config)
            return layer.routed_experts.quant_method.experts_cls

        with vllm_blocks.single_rank():
            before = [choice(folder) for folder in sys.argv[1:]]
            with pytest.raises(ValueError, match="Unknown moe_backend"):
                choice(sys.argv[1], "metashuffle")
            register()
            assert [choice(folder) for folder in sys.argv[1:]] == before
            assert "metashuffle_kernels" not in sys.modules
            with pytest.raises(ValueError, match="Unknown moe_backend"):
                choice(sys.argv[1], "metashuffel")

            # Nor does another model in the same process, which does select us, change anything.
            for folder in sys.argv[1:]:
                assert choice(folder, "metashuffle").__name__ == "MetaShuffleRoutedExperts"
            assert [choice(folder) for folder in sys.argv[1:]] == before
    """
    folders = [write_config(Model("qwen3", kind), tmp_path / kind) for kind in ("bf16", "block")]
    run(script, *folders)
