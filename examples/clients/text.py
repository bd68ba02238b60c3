"""A pretrained text encoder, whose last layer is fine-tuned on padded batches. It needs the extra [text].

    python examples/clients/text.py DATA TARGET

DATA has a file NAME.parquet for each client, with the columns ``text`` and ``label``.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import fedrf

folder, target = Path(sys.argv[1]), sys.argv[2]
NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).requires_grad_(False)
encoder.encoder.layer[-1].requires_grad_(True)


def collate(rows):
    batch = tokenizer([row["text"] for row in rows], padding=True, truncation=True, max_length=32, return_tensors="pt")
    return {**batch, "label": torch.tensor([row["label"] for row in rows])}


tables = {path.stem: pd.read_parquet(path).to_dict("records") for path in sorted(folder.glob("*.parquet"))}
clients = {name: DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collate) for name, rows in tables.items()}

for method in ("source-only", "fedrf-plus"):
    result = fedrf.fit(
        clients,
        target=target,
        extractor=encoder,  # Its last hidden state is averaged over the tokens that attention_mask keeps.
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 5e-4),
        config=fedrf.Config(method=method, rounds=8, local_steps=8),
    )
    print(f"{method}: {result.target_accuracy:.1f}%")
