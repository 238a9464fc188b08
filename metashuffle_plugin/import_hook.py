"""Act on a host's module when the host imports it, so that we never pay for the import."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], None]


def when_imported(name: str, action: Action) -> None:
    """Call `action` on module `name`: now if it is loaded, otherwise right after it loads."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(MetaPathFinder):
    """Has the other finders locate one module, and appends the action to its loading."""

    def __init__(self, name: str, action: Action) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            # A loader may serve several modules, and a module may be loaded again.
            if module.__name__ == self._name and self in sys.meta_path:
                # A new list, because another thread may be walking the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
