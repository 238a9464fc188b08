"""What a later release of an engine may do to its configs."""

import dataclasses


def add_field(config: type, name: str, default: object, monkeypatch) -> None:
    """Give the engine's own dataclass one more field, until the end of the test."""
    added = dataclasses.make_dataclass("Added", [(name, object, default)]).__dataclass_fields__
    monkeypatch.setattr(config, "__dataclass_fields__", config.__dataclass_fields__ | added)
    monkeypatch.setattr(config, name, default, raising=False)
