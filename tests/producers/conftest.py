"""The real producers, on the CPU and with no network."""

import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # some write logs and caches there
    torch.manual_seed(0)
