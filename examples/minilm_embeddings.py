"""Run a real model's embedding LayerNorm through an emitted file, and compare it with torch.

Needs the `models` extra and torch, and downloads about 90 MB.
"""

import json
import runpy
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import normc as nc

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main():
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    eps = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["layer_norm_eps"]
    words, positions, segments = (
        weights[f"embeddings.{kind}_embeddings.weight"]
        for kind in ("word", "position", "token_type")
    )
    gamma, beta = weights["embeddings.LayerNorm.weight"], weights["embeddings.LayerNorm.bias"]
    # Every word of the vocabulary, each at some position.
    x = words + positions[np.arange(len(words)) % len(positions)] + segments[0]

    width = nc.f32[len(gamma)]
    kernel = nc.compile(nc.trace(nc.layer_norm, nc.f32["N", len(gamma)], width, width, eps=eps))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "embedding_norm.py")
        kernel.save(path)
        y = runpy.run_path(str(path))[kernel.name](x, gamma, beta)  # NumPy alone from here

    x64, gamma64, beta64 = (torch.tensor(a, dtype=torch.float64) for a in (x, gamma, beta))
    expected = torch.nn.functional.layer_norm(x64, gamma.shape, gamma64, beta64, eps).numpy()
    error = np.abs(y - expected).max()
    print(f"{MODEL}: {len(x)} rows, largest difference from torch in float64: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
