"""Trains a language model. `python train.py --help` lists the settings."""

from lm.launch.entry import main

if __name__ == "__main__":
    main()
