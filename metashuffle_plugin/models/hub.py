"""Find a model's config.json, on disk or on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.plain_text import one_line


def locate(model: str) -> Path:
    """A path that exists wins over a hub name. No weights are downloaded."""
    path = Path(os.path.expanduser(model))
    try:
        if path.exists() or model.endswith(".json"):
            return path
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None

    from huggingface_hub import errors, hf_hub_download

    try:
        config = hf_hub_download(model, "config.json")
        # Only ModelOpt checkpoints have this file. It lands beside the other.
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(model, "hf_quant_config.json")
        return Path(config)
    except errors.HFValidationError:
        cause = "is neither a path nor a hub name; pass a folder, a config.json or owner/name"
    except errors.GatedRepoError:
        cause = "is gated; accept its licence on the hub, and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "is neither on disk nor on the hub; check the name, and set HF_TOKEN if private"
    except errors.LocalEntryNotFoundError:
        cause = (
            "is not on disk, and the hub did not give it; check the name, the network, HF_TOKEN "
            "and HF_HUB_OFFLINE, or pass its config.json"
        )
    except errors.EntryNotFoundError:
        cause = "has no config.json on the hub; pick a checkpoint in the format of Transformers"
    except Exception as error:  # The hub's HTTP client has errors of its own.
        cause = f"could not be fetched ({one_line(error)}); pass its config.json"
    raise InputError(f"{model!r} {cause}")
