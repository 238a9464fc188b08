"""The probe of a test server that has LoRA adapters."""

import vllm_probe


class Probe(vllm_probe.Probe):
    def probe_adapters(self) -> dict:
        """Since the first call: the adapters put into a slot, and the batches that mixed some."""
        if not hasattr(self, "_probe_counts"):
            self._probe_counts = _count(self.model_runner.lora_manager._adapter_manager)
        return self._probe_counts


def _count(manager) -> dict[str, int]:
    counts = {"swaps": 0, "mixed batches": 0}
    activate, set_mapping = manager.activate_adapter, manager.set_adapter_mapping

    def activate_adapter(number: int) -> bool:
        counts["swaps"] += (swapped := activate(number))
        return swapped

    def set_adapter_mapping(mapping) -> None:
        counts["mixed batches"] += len({*mapping.prompt_mapping} - {0}) > 1
        set_mapping(mapping)

    manager.activate_adapter, manager.set_adapter_mapping = activate_adapter, set_adapter_mapping
    return counts
