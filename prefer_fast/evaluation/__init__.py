"""Measuring the methods on labelled images. `study.evaluate` is the way in.

Nothing is imported here, so that the command line can read `settings` without loading torch.
"""
