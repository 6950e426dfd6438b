"""The conformance kit: `python -m torch_lazy.testing --backend NAME`.

It runs PyTorch's own samples for operators, modules and optimizers on the lazy device, and
compares each with eager. `suites` makes the cases, `check` runs one subject's, `compare`
judges them, `workers` survives crashes, and `results` keeps and sums up the outcome.

May import every other package, but drives the device through its public names.
"""
