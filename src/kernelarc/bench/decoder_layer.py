"""A campaign of the built-in agents on the `decoder-layer` problem, whose closing measurement is the figure."""

import tempfile
import time
from pathlib import Path

import torch

from kernelarc.bench.products import require_hopper
from kernelarc.campaign.opening import Observer
from kernelarc.campaign.run import optimize
from kernelarc.campaign.settings import Settings
from kernelarc.campaign.summary import Summary
from kernelarc.problem.locate import load_problem

_BUDGET_SECONDS = 120


def measure_decoder_layer(device: torch.device, observer: Observer) -> Summary:
    require_hopper(device)
    settings = Settings(budget=_BUDGET_SECONDS, is_budget_firm=False, device=str(device))
    with tempfile.TemporaryDirectory() as folder:
        return optimize(load_problem("decoder-layer"), Path(folder), settings, observer, time.monotonic())
