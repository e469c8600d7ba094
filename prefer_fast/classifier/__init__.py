"""Build a classifier, store it, change its labels and run it.

Nothing is imported here, so that `head` needs only what the tensor API needs.
"""
