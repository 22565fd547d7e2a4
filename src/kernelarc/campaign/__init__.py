"""One optimisation run: baselines, agents, budget, shape gating."""
