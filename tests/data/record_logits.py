"""Records float32 transformers' logits for the tiny models, as ARCHITECTURE.npz beside this file.

    python tests/data/record_logits.py

It needs torch and transformers 5.17 or later; the tests need neither. Run it after changing tiny_models.py.
"""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import tiny_models
import torch
import transformers

ROWS = 160  # the last ones


def make_config(settings):
    return transformers.AutoConfig.for_model(**copy.deepcopy(settings))


def list_tensors(config):
    state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in state.items() if tensor.is_floating_point()},
        "integers": {name: tensor.tolist() for name, tensor in state.items() if not tensor.is_floating_point()},
    }


def logits(folder, settings):
    """Loads the very files that the converter will read, so that transformers vouches for their layout too."""
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=make_config(settings), dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    with torch.no_grad():
        return model(torch.tensor(tiny_models.token_ids())[None], use_cache=False).logits[0, -ROWS:].numpy()


def record(architecture, folder):
    settings = tiny_models.LAYOUTS[architecture].config
    listing = list_tensors(make_config(settings))
    tiny_models.checkpoint(architecture, listing).write(folder)
    expected = logits(folder, settings)
    if "indexer_budget" in settings:
        effect = np.median(tiny_models.row_errors(logits(folder, settings | {"indexer_budget": 256}), expected))
        print(f"{architecture}: dense attention would move the logits by {effect:.2g}")
        assert effect > 0.05, "the selection must matter"
    np.savez_compressed(
        tiny_models.FOLDER / f"{architecture}.npz",
        logits=expected,
        listing=json.dumps(listing),
        transformers=transformers.__version__,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in tiny_models.LAYOUTS:
            record(name, Path(scratch) / name)
