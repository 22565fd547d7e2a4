"""The judge's side of timing: rounds of paired calls, their audit, and the device lock."""
