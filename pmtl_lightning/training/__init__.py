"""The training loop, written once, and the LightningModules that run in it."""
