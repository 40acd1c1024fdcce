"""Trains a language model. `python train.py --help` lists the settings."""

from lm.cli.train import main

if __name__ == "__main__":
    main()
