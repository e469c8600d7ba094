"""`python -m prefer_fast`, which is also how torchrun starts the command."""

from prefer_fast.cli import main

main()
