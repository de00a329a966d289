"""`python train.py OVERRIDES` is `seglab train OVERRIDES`."""

import sys

from seglab.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], program=["python", sys.argv[0]])
