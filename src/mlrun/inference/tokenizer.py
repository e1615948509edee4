"""The tokenizer, or the image or audio processor, that belongs in a pretrained folder.

Without one, transformers builds a tokenizer of only its special tokens, and the model answers at random.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any

from mlrun.errors import InputError
from mlrun.tasks.loading import load_data
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)


def returned_tokenizer(saved: SavedRun) -> Any:
    """The one that the run's data function returns, or None."""
    if not saved.described.get("tokenizer"):
        return None
    try:
        with saved.importing_code(prefer_originals=True):
            data = load_data(saved.config, {"run:dir": str(saved.run.dir)})
            if data.fingerprint() != saved.run.record.fingerprint:
                log.warning("The data has changed since training. If the tokenizer is fitted to it, so has that.")
    except InputError as error:
        log.warning("The tokenizer of %s cannot be made again. %s", saved.config.data, error)
        return None
    return data.tokenizer


def checkpoints_tokenizer(model: Any, out: Path) -> Any:
    """That of the checkpoint which the model was loaded from, or None. Says which."""
    name = getattr(model, "name_or_path", None)
    if name is None:  # not from transformers
        return None
    found = _load(name, getattr(model.config, "_commit_hash", None)) if name else None
    if found is None:
        log.warning(
            "Found no tokenizer or processor for this model. Before you use the folder, run "
            'tokenizer.save_pretrained("%s") with the one that it was trained with.',
            out,
        )
    else:
        log.warning(
            'The export has the %s of %s. If training used another, run its save_pretrained("%s").',
            type(found).__name__,
            name,
            out,
        )
    return found


def _load(name: str, revision: str | None) -> Any:
    from transformers import AutoFeatureExtractor, AutoProcessor

    # The first gives a lone tokenizer or image processor too, but fails for a speech model without a vocabulary.
    for loader in (AutoProcessor, AutoFeatureExtractor):
        with contextlib.suppress(Exception):  # each class fails in its own way where its files are missing
            found = loader.from_pretrained(name, revision=revision, trust_remote_code=False)
            # Or it makes up a vocabulary: the special tokens, and at most a word separator.
            if not hasattr(found, "all_special_tokens") or len(found) > len(found.all_special_tokens) + 1:
                return found
    return None
